// Activations, RMSNorm, rotary embedding and row mixing, against their definitions in float64.

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "fixtures.h"
#include "kernels/rowwise/activation.h"
#include "kernels/rowwise/mix_rows.h"
#include "kernels/rowwise/rms_norm.h"
#include "kernels/rowwise/rotary.h"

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

TEST_P(Rowwise, SwigluAndItsGradient) {
  for (const Case& c : ragged_cases()) {
    const std::int64_t half = c.columns;
    const Case wide{c.dtype, c.rows, 2 * half};
    const Buffer x = wide.uniform(random, 6), dy = c.uniform(random, 1);
    const Buffer y = c.empty(), dx = wide.empty();
    swiglu(x.view(), y.data(), context());
    EXPECT_TRUE(rounds(y, [&](auto i, auto j) {
      return value_at(kSilu, x.get(i, j)) * x.get(i, half + j);
    })) << c;
    swiglu_backward(x.view(), dy.data(), dx.data(), context());
    EXPECT_TRUE(rounds(dx, [&](auto i, auto j) {
      if (j >= half) return dy.get(i, j - half) * value_at(kSilu, x.get(i, j - half));
      return dy.get(i, j) * slope_at(kSilu, x.get(i, j)) * x.get(i, half + j);
    })) << c;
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
    mix_rows(in.view(), terms, out.view(), context());
    EXPECT_TRUE(rounds(out, [&](auto i, auto j) {
      double sum = 0;
      for (const RowTerm& term : terms)
        sum += term.to == i ? term.weight * in.get(term.from, j) : 0;
      return sum;
    })) << c;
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
    swiglu_backward(x.view(), other.data(), y.data(), where);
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
    mix_rows(x.view(), terms, y.view(), where);
    return all.append(y.raw());
  };
  const std::string alone = results(context(1));
  for (const int threads : {2, 7}) EXPECT_TRUE(results(context(threads)) == alone) << threads;
}

}  // namespace
}  // namespace foothill::test
