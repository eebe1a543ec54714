// The kernels that work row by row, against their definitions in float64.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "fixtures.h"
#include "kernels/rowwise/activation.h"
#include "kernels/rowwise/adam.h"
#include "kernels/rowwise/copy_blocks.h"
#include "kernels/rowwise/cross_entropy.h"
#include "kernels/rowwise/mix_rows.h"
#include "kernels/rowwise/rms_norm.h"
#include "kernels/rowwise/rotary.h"
#include "kernels/rowwise/softmax.h"

namespace foothill::test {
namespace {

using enum ActivationKind;
using enum DType;

struct Case {
  DType dtype;
  std::int64_t rows, columns;

  Buffer empty() const { return {dtype, rows, columns}; }
  Buffer uniform(std::mt19937& random, double limit) const {
    return empty().fill(random, -limit, limit);
  }
};

std::ostream& operator<<(std::ostream& out, const Case& c) {
  return out << c.rows << "x" << c.columns << " of " << name(c.dtype);
}

/// Widths on each side of one, two and four vectors, and one that is cut into pieces.
std::vector<Case> ragged_cases() {
  std::vector<Case> cases;
  for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
    for (const int width : {1, 3, 8, 15, 17, 32, 47, 64, 131}) cases.push_back({dtype, 3, width});
    cases.insert(cases.end(), {{dtype, 0, 5}, {dtype, 35, 9}, {dtype, 1, 8229}});
  }
  return cases;
}

/// `function(row, column)` of each element.
template <class Function>
std::vector<double> tabulate(std::int64_t rows, std::int64_t columns, const Function& function) {
  std::vector<double> values(rows * columns);
  for (std::int64_t i = 0; i < rows * columns; ++i) values[i] = function(i / columns, i % columns);
  return values;
}

/// Whether `out` holds `function` rounded once, give or take float32 arithmetic.
template <class Function>
testing::AssertionResult rounds(const Buffer& out, const Function& function,
                                double absolute = 2e-6) {
  const MutableMatrix& view = out.view();
  const double unit = view.dtype == kBFloat16 ? 0x1p-8 : view.dtype == kFloat16 ? 0x1p-11 : 0;
  return near(out, tabulate(view.rows, view.columns, function), unit + 5e-6, absolute);
}

double value_at(ActivationKind kind, double x) {
  if (kind == kRelu) return x < 0 ? 0 : x;
  if (kind == kGeluErf) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  const double tanh_gain = 2 * std::sqrt(2 / std::numbers::pi) * (1 + 0.044715 * x * x);
  return x / (1 + std::exp(-x * (kind == kSilu ? 1 : kind == kFastGelu ? 1.702 : tanh_gain)));
}

double slope_at(ActivationKind kind, double x) {
  constexpr double kStep = 1e-5;
  return (value_at(kind, x + kStep) - value_at(kind, x - kStep)) / (2 * kStep);
}

/// `1 / sqrt(mean(s^2) + epsilon)` for each row, where `s` is a function of a row and a column.
template <class Function>
std::vector<double> rstd_of(const Case& c, double epsilon, const Function& s) {
  return tabulate(c.rows, 1, [&](auto i, auto) {
    double squares = 0;
    for (std::int64_t j = 0; j < c.columns; ++j) squares += s(i, j) * s(i, j);
    return 1 / std::sqrt(squares / static_cast<double>(c.columns) + epsilon);
  });
}

FOOTHILL_TEST_ON_EVERY_TIER(Rowwise);

TEST_P(Rowwise, ActivationsAndTheirSlopes) {
  for (const Case& c : ragged_cases()) {
    const Buffer x = c.uniform(random, 9), dy = c.uniform(random, 1);
    for (const ActivationKind kind : {kRelu, kSilu, kFastGelu, kGeluErf, kGeluTanh}) {
      SCOPED_TRACE(testing::Message() << c << ", kind " << static_cast<int>(kind));
      const Buffer y = c.empty(), dx = c.empty();
      activate(kind, x.view(), y.data(), context());
      EXPECT_TRUE(rounds(y, [&](auto i, auto j) { return value_at(kind, x.get(i, j)); }));
      if (kind == kRelu || kind == kSilu) continue;
      activate_backward(kind, x.view(), dy.data(), dx.data(), context());
      EXPECT_TRUE(
          rounds(dx, [&](auto i, auto j) { return dy.get(i, j) * slope_at(kind, x.get(i, j)); }));
    }
  }
}

TEST_P(Rowwise, ActivationsKeepNanAndSurviveHugeInputsInPlace) {
  const std::array inputs{0.0, 1e-30, 100.0, -100.0, 6e4, -6e4, double{INFINITY}, double{NAN}};
  for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
    for (const ActivationKind kind : {kRelu, kSilu, kFastGelu, kGeluErf, kGeluTanh}) {
      Buffer x(dtype, 1, 43);
      const auto input = [&](auto j) { return rounded(dtype, inputs[j % inputs.size()]); };
      for (int j = 0; j < 43; ++j) x.set(0, j, input(j));
      activate(kind, x.view(), x.data(), context());
      EXPECT_TRUE(rounds(x, [&](auto, auto j) { return value_at(kind, input(j)); }))
          << name(dtype) << ", kind " << static_cast<int>(kind);
    }
  }
}

TEST_P(Rowwise, GatedUnitsAndTheirGradients) {
  for (const Case& c : ragged_cases()) {
    const std::int64_t half = c.columns;
    const Case wide{c.dtype, c.rows, 2 * half};
    const Buffer x = wide.uniform(random, 6), dy = c.uniform(random, 1);
    const Buffer y = c.empty(), activated = c.empty(), dx = wide.empty();
    for (const Glu glu : {Glu{}, Glu{kGeluErf, false}, Glu{kGeluTanh, true}}) {
      const std::int64_t gate = glu.gate_first ? 0 : half, linear = half - gate;
      const auto factor = [&](auto i, auto j) { return value_at(glu.kind, x.get(i, gate + j)); };
      gate_rows(glu, x.view(), y.data(), glu.kind == kSilu ? nullptr : activated.data(), context());
      EXPECT_TRUE(rounds(y, [&](auto i, auto j) { return factor(i, j) * x.get(i, linear + j); }))
          << c;
      EXPECT_TRUE(glu.kind == kSilu || rounds(activated, factor)) << c;
      gate_rows_backward(glu, x.view(), nullptr, dy.data(), dx.data(), context());
      const auto gradient = [&](auto i, auto column) {
        const std::int64_t j = column % half;
        if (column == linear + j) return dy.get(i, j) * factor(i, j);
        return dy.get(i, j) * slope_at(glu.kind, x.get(i, column)) * x.get(i, linear + j);
      };
      EXPECT_TRUE(rounds(dx, gradient, glu.kind == kSilu ? 2e-6 : 1e-5)) << c;
    }
  }
}

TEST_P(Rowwise, ClippedSwigluOfInterleavedRows) {
  for (const Case& c : ragged_cases()) {
    const Buffer x = Case{c.dtype, c.rows, 2 * c.columns}.uniform(random, 6);
    const Buffer y(kFloat32, c.rows, c.columns);
    const auto keep = [&](std::int64_t row, const float* values) {
      std::memcpy(y.view().at(row, 0), values, bytes(kFloat32, c.columns));
    };
    run_swiglu({.interleaved = true, .clipping = Clipping{4, 1.5F, 0.5F}, .consume = keep},
               x.view(), context());
    EXPECT_TRUE(rounds(y, [&](auto i, auto j) {
      const double gate = std::min(x.get(i, 2 * j), 4.0);
      return gate / (1 + std::exp(-1.5 * gate)) * (std::clamp(x.get(i, 2 * j + 1), -4., 4.) + 0.5);
    })) << c;
  }
}

/// The logarithm of the sum of the exponentials of each row of `s`.
template <class Function>
std::vector<double> log_sums(const Case& c, const Function& s) {
  return tabulate(c.rows, 1, [&](auto i, auto) {
    double sum = 0;
    for (std::int64_t j = 0; j < c.columns; ++j) sum += std::exp(s(i, j));
    return std::log(sum);
  });
}

TEST_P(Rowwise, MaskedSoftmaxAndItsGradient) {
  for (const Case& c : ragged_cases()) {
    const Buffer x = c.uniform(random, 20), dy = c.uniform(random, 1), out = c.empty();
    const Buffer mask = Buffer(kInt8, c.rows, c.columns).fill(random, 0, 1);
    const Scores scores{x.view(), [&](auto row) { return mask.view().at(row, 0); }, 0.5F, -9};
    const auto s = [&](auto i, auto j) { return mask.get(i, j) != 0 ? -9 : x.get(i, j) / 2; };
    const std::vector<double> logs = log_sums(c, s);
    const auto y = [&](auto i, auto j) { return std::exp(s(i, j) - logs[i]); };
    softmax(scores, out.view(), context());
    EXPECT_TRUE(rounds(out, y, c.dtype == kFloat16 ? 0x1p-24 : 0)) << c;
    std::vector<double> dots(c.rows);
    for (std::int64_t i = 0; i < c.rows; ++i) {
      for (std::int64_t j = 0; j < c.columns; ++j) dots[i] += y(i, j) * dy.get(i, j);
    }
    softmax_backward(scores, /*is_result=*/false, dy.view(), out.data(), context());
    EXPECT_TRUE(rounds(out, [&](auto i, auto j) {
      return mask.get(i, j) != 0 ? 0 : y(i, j) * (dy.get(i, j) - dots[i]) / 2;
    })) << c;
  }
}

TEST_P(Rowwise, ASoftmaxReachesTheSubnormals) {
  Buffer x(kFloat32, 1, 120);
  for (int j = 0; j < 120; ++j) x.set(0, j, -j);
  x.set(0, 119, -HUGE_VAL);
  softmax({x.view()}, x.view(), context());
  EXPECT_TRUE(rounds(x, [](auto, auto j) { return std::exp(-j) * (1 - std::exp(-1)); }, 0x1p-149));
}

TEST_P(Rowwise, CrossEntropyAndItsGradient) {
  for (const Case& c : ragged_cases()) {
    const Buffer x = c.uniform(random, 9), out = c.empty(), losses(kFloat32, c.rows, 1);
    std::vector<std::int64_t> targets(c.rows);
    for (std::int64_t& target : targets) target = random() % c.columns;
    const std::vector<float> halves(c.rows, 0.5F);
    const CrossEntropy loss{x.view(), targets.data(), halves.data()};
    const std::vector<double> logs = log_sums(c, [&](auto i, auto j) { return x.get(i, j); });
    const auto log_prob = [&](auto i, auto j) { return x.get(i, j) - logs[i]; };
    cross_entropy(loss, out.data(), losses.data<float>(), context());
    EXPECT_TRUE(rounds(out, log_prob)) << c;
    EXPECT_TRUE(rounds(losses, [&](auto i, auto) { return -log_prob(i, targets[i]) / 2; })) << c;
    cross_entropy_backward(loss, /*is_log_prob=*/false, out.data(), context());
    EXPECT_TRUE(rounds(out, [&](auto i, auto j) {
      return (std::exp(log_prob(i, j)) - (j == targets[i] ? 1 : 0)) / 2;
    })) << c;
  }
}

TEST_P(Rowwise, AdamTakesOneStep) {
  for (const Case& c : ragged_cases()) {
    const Buffer grad = c.uniform(random, 2);
    const Buffer var = c.empty().fill(3), m = c.empty().fill(0.5), v = c.empty().fill(2);
    adam({.beta1 = 0.75F,
          .beta2 = 0.5F,
          .epsilon = 0.25F,
          .rate = 0.5F,
          .correction = 4,
          .keep = 0.5F},
         {c.dtype, var.data(), m.data(), v.data(), grad.data()}, c.rows * c.columns, context());
    const auto mean = [&](auto i, auto j) { return 0.375 + grad.get(i, j) / 4; };
    const auto square = [&](auto i, auto j) { return 1 + grad.get(i, j) * grad.get(i, j) / 2; };
    EXPECT_TRUE(rounds(m, mean)) << c;
    EXPECT_TRUE(rounds(v, square)) << c;
    EXPECT_TRUE(rounds(var, [&](auto i, auto j) {
      return 1.5 - mean(i, j) / (std::sqrt(square(i, j) / 4) + 0.25) / 2;
    })) << c;
  }
}

TEST_P(Rowwise, TheLastCopyToAPlaceStays) {
  constexpr std::int64_t kRows = 400, kPlaces = 150, kWidth = 168;
  const Buffer in = Buffer(kInt32, kRows, kWidth).fill(random, -99, 99);
  std::vector<BlockCopy> copies;
  std::vector<std::int64_t> last(kPlaces, -1);
  for (std::int64_t row = 0; row < kRows; ++row) {
    const std::int64_t place = random() % kPlaces;
    copies.push_back({place * kWidth, row * kWidth});
    last[place] = row;
  }
  // Each row is cut into pieces of `run` elements, of which the first half and the second
  // alternate.
  for (const std::int64_t run : {1, 4, 84}) {
    const Buffer out = Buffer(kInt32, kPlaces, kWidth).fill(100);
    const std::array block{BlockAxis{2, run, kWidth / 2}, BlockAxis{kWidth / 2 / run, 2 * run, run},
                           BlockAxis{run, 1, 1}};
    copy_blocks(in.data(), out.data(), 4, block, copies, context());
    EXPECT_TRUE(near(out, tabulate(kPlaces, kWidth,
                                   [&](auto i, auto j) {
                                     const std::int64_t from =
                                         j / run % 2 * kWidth / 2 + j / run / 2 * run;
                                     return last[i] < 0 ? 100 : in.get(last[i], from + j % run);
                                   })))
        << run;
  }
}

TEST_P(Rowwise, RmsNormWithAndWithoutAResidual) {
  for (const Case& c : ragged_cases()) {
    for (const bool adds : {false, true}) {
      SCOPED_TRACE(testing::Message() << c << (adds ? " with a residual" : ""));
      const Buffer x = c.uniform(random, 4), residual = c.uniform(random, 4);
      const Buffer gamma = Case{adds ? kFloat32 : c.dtype, 1, c.columns}.uniform(random, 2);
      const Buffer y = c.empty(), sum = c.empty(), rstd(kFloat32, c.rows, 1);
      rms_norm({x.view(),
                {gamma.data(), gamma.view().dtype},
                0.01,
                adds ? residual.data() : nullptr,
                sum.data(),
                rstd.data<float>()},
               y.data(), context());
      if (adds) {
        EXPECT_TRUE(rounds(sum, [&](auto i, auto j) { return x.get(i, j) + residual.get(i, j); }));
      }
      const auto s = [&](auto i, auto j) { return (adds ? sum : x).get(i, j); };
      const auto exact = rstd_of(c, 0.01, s);
      EXPECT_TRUE(near(rstd, exact, 2e-6));
      EXPECT_TRUE(rounds(y, [&](auto i, auto j) { return s(i, j) * exact[i] * gamma.get(0, j); }));
    }
  }
}

TEST_P(Rowwise, RmsNormInBands) {
  for (const Case& c : ragged_cases()) {
    for (const bool round_sum : {false, true}) {
      const Buffer x = c.uniform(random, 4), residual = c.uniform(random, 4), sum = c.empty();
      const Buffer gamma = Case{c.dtype, 1, c.columns}.uniform(random, 2);
      const Buffer beta = Case{kFloat32, 1, c.columns}.uniform(random, 1);
      const Buffer y(kFloat32, c.rows, c.columns);
      const auto keep = [&](std::int64_t first, const Matrix& band) {
        std::memcpy(y.view().at(first, 0), band.data, bytes(kFloat32, band.rows * band.columns));
      };
      rms_norm_bands({x.view(), {gamma.data(), c.dtype}, 0.01, residual.data(), sum.data()},
                     {beta.data<float>(), round_sum, keep}, context());
      const auto added = [&](auto i, auto j) { return x.get(i, j) + residual.get(i, j); };
      EXPECT_TRUE(rounds(sum, added)) << c;
      const auto s = [&](auto i, auto j) { return round_sum ? sum.get(i, j) : added(i, j); };
      const auto rstd = rstd_of(c, 0.01, s);
      EXPECT_TRUE(rounds(y, [&](auto i, auto j) {
        return s(i, j) * rstd[i] * gamma.get(0, j) + beta.get(0, j);
      })) << c;
    }
  }
}

TEST_P(Rowwise, RmsNormGradients) {
  for (const Case& c : ragged_cases()) {
    const Buffer x = c.uniform(random, 4), dy = c.uniform(random, 1), dx = c.empty();
    const Buffer gamma = Case{kFloat32, 1, c.columns}.uniform(random, 2);
    const Buffer dgamma(kFloat32, 1, c.columns);
    const auto r = rstd_of(c, 0.5, [&](auto i, auto j) { return x.get(i, j); });
    Buffer rstd(kFloat32, c.rows, 1);
    for (std::int64_t i = 0; i < c.rows; ++i) rstd.set(i, 0, r[i]);
    rms_norm_backward({x.view(), dy.data(), gamma.data<float>(), rstd.data<float>(), dx.data(),
                       dgamma.data<float>()},
                      context());

    const auto mean = tabulate(c.rows, 1, [&](auto i, auto) {
      double sum = 0;
      for (int j = 0; j < c.columns; ++j) sum += dy.get(i, j) * gamma.get(0, j) * x.get(i, j);
      return sum / static_cast<double>(c.columns);
    });
    EXPECT_TRUE(rounds(dx, [&](auto i, auto j) {
      return r[i] * (dy.get(i, j) * gamma.get(0, j) - x.get(i, j) * r[i] * r[i] * mean[i]);
    })) << c;
    const auto column_sum = [&](auto, auto j) {
      double sum = 0;
      for (std::int64_t i = 0; i < c.rows; ++i) sum += dy.get(i, j) * x.get(i, j) * r[i];
      return sum;
    };
    EXPECT_TRUE(rounds(dgamma, column_sum, 1e-5)) << c;
  }
}

/// Rotates `batches x 3 x 2` rows. The angles depend on the middle axis alone.
void rotate_rows(const Buffer& x, const Buffer& cos, const Buffer& sin, std::int64_t span,
                 const Buffer& out, const Context& context) {
  const std::int64_t width = x.view().columns;
  const std::array<std::int64_t, 3> dense{6 * width, 2 * width, width}, repeated{0, width, 0};
  rotate({.dtype = x.view().dtype,
          .sizes = {x.view().rows / 6, 3, 2},
          .width = width,
          .span = span,
          .x = {x.data(), dense},
          .cos = {cos.data(), repeated},
          .sin = {sin.data(), repeated},
          .out = {out.data(), dense}},
         context);
}

TEST_P(Rowwise, RotationOfNeighboursHalvesAndQuarters) {
  for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
    for (const std::int64_t width : {2, 6, 12, 16, 34, 64, 100, 134, 256}) {
      for (const std::int64_t span : {std::int64_t{1}, width / 2, width / 4}) {
        if (span == 0 || width % (2 * span) != 0) continue;
        const Case c{dtype, 12, width}, angles{dtype, 3, width};
        const Buffer x = c.uniform(random, 2), y = c.empty();
        const Buffer cos = angles.uniform(random, 1), sin = angles.uniform(random, 1);
        rotate_rows(x, cos, sin, span, y, context());
        EXPECT_TRUE(rounds(
            y,
            [&](auto i, auto j) {
              const double rotated = j / span % 2 == 0 ? -x.get(i, j + span) : x.get(i, j - span);
              return x.get(i, j) * cos.get(i / 2 % 3, j) + rotated * sin.get(i / 2 % 3, j);
            }))
            << c << ", span " << span;
        rotate_rows(x, cos, sin, span, x, context());
        EXPECT_TRUE(x.raw() == y.raw()) << c << " in place, span " << span;
      }
    }
  }
}

TEST_P(Rowwise, MixedRowsAreWeightedSums) {
  // Row 0 has three terms, row 1 a copy, row 2 none, and row 3 one with a weight.
  const std::vector<RowTerm> terms{{3, 0, -0.3F}, {0, 2, 0.7F}, {1, 1}, {0, 0, 1.5F}, {0, 2}};
  for (const Case& c : ragged_cases()) {
    const Buffer in = Case{c.dtype, 3, c.columns}.uniform(random, 2), out(c.dtype, 4, c.columns);
    mix_rows(std::array<Matrix, 1>{in.view()}, terms, out.view(), context());
    EXPECT_TRUE(rounds(out, [&](auto i, auto j) {
      double sum = 0;
      for (const RowTerm& term : terms)
        sum += term.to == i ? term.weight * in.get(term.from, j) : 0;
      return sum;
    })) << c;
    const Buffer dots(kFloat32, std::ssize(terms), 1);
    dot_rows(in.view(), out.view(), terms, dots.data<float>(), context());
    const auto dot = [&](auto i, auto) {
      double sum = 0;
      for (std::int64_t j = 0; j < c.columns; ++j) {
        sum += in.get(terms[i].from, j) * out.get(terms[i].to, j);
      }
      return sum;
    };
    EXPECT_TRUE(rounds(dots, dot, 1e-6 * static_cast<double>(c.columns))) << c;
  }
}

TEST_P(Rowwise, ThreadsChangeNoBit) {
  const Case c{kBFloat16, 402, 302};
  const Buffer x = c.uniform(random, 4), other = c.uniform(random, 1);
  const Buffer floats = Case{kFloat32, 1, c.rows}.uniform(random, 1);
  std::vector<RowTerm> terms(2 * c.rows);
  for (std::int64_t i = 0; i < 2 * c.rows; ++i) terms[i] = {i * 7 % c.rows, i / 2, 0.3F};
  const auto results = [&](const Context& where) {
    const Buffer y = c.empty(), sum = c.empty(), dgamma(kFloat32, 1, c.columns);
    std::string all;
    activate(kGeluErf, x.view(), y.data(), where);
    all += y.raw();
    gate_rows_backward({}, x.view(), nullptr, other.data(), y.data(), where);
    all += y.raw();
    rms_norm({x.view(), {floats.data(), kFloat32}, 1e-6, other.data(), sum.data()}, y.data(),
             where);
    all += y.raw();
    rms_norm_backward({x.view(), other.data(), floats.data<float>(), floats.data<float>(), y.data(),
                       dgamma.data<float>()},
                      where);
    all.append(y.raw()).append(dgamma.raw());
    rotate_rows(x, other, other, c.columns / 2, y, where);
    all += y.raw();
    mix_rows(std::array<Matrix, 1>{x.view()}, terms, y.view(), where);
    return all.append(y.raw());
  };
  const std::string alone = results(context(1));
  for (const int threads : {2, 7}) EXPECT_TRUE(results(context(threads)) == alone) << threads;
}

}  // namespace
}  // namespace foothill::test
