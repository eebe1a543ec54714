#include "kernels/convolution/convolution.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "fixtures.h"
#include "kernels/convolution/overlap_add.h"
#include "kernels/convolution/tiling.h"
#include "kernels/convolution/winograd.h"

namespace foothill::test {
namespace {

FOOTHILL_TEST_ON_EVERY_TIER(Convolutions);

constexpr std::array kFloatTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32};

ConvolutionAxis axis(std::int64_t input, std::int64_t taps, std::int64_t stride = 1,
                     std::int64_t padding = 0, std::int64_t dilation = 1) {
  const std::int64_t output = (input + 2 * padding - (taps - 1) * dilation - 1) / stride + 1;
  return {input, output, taps, stride, padding, dilation};
}

Elements elements_of(const Buffer& buffer) {
  return {buffer.data(), buffer.view().dtype, buffer.view().columns};
}

std::vector<double> values_of(const Buffer& buffer) {
  std::vector<double> values(buffer.view().columns);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = buffer.get(0, i);
  return values;
}

/// A tensor's definition in float64, and the sum of its terms' squares.
struct Exact {
  explicit Exact(const Buffer& like) : sums(like.view().columns), squares(sums.size()) {}
  void add(std::int64_t index, double term) {
    sums[index] += term;
    squares[index] += term * term;
  }
  std::vector<double> sums;
  std::vector<double> squares;
};

/// Three tensors, of which each is also computed from the other two.
struct Tensors {
  explicit Tensors(const Convolution& s)
      : input(s.dtype, 1, s.batch * s.groups * s.input_channels * s.input_pixels()),
        weight(s.dtype, 1, s.weights()),
        output(s.dtype, 1, s.batch * s.groups * s.output_channels * s.output_pixels()) {}
  Buffer input;
  Buffer weight;
  Buffer output;
};

struct Case {
  Case(const Convolution& geometry, std::mt19937& random) : shape(geometry), given(geometry) {
    for (Buffer* buffer : {&given.input, &given.weight, &given.output}) buffer->fill(random, -1, 1);
  }

  Tensors run(const Context& context) const {
    Tensors made(shape);
    convolve(shape, given.input.data(), given.weight.data(), {}, made.output.data(), context);
    convolve_transposed(shape, given.output.data(), given.weight.data(), {}, made.input.data(),
                        context);
    convolution_weight_gradient(shape, given.input.data(), given.output.data(), made.weight.data(),
                                context);
    return made;
  }

  /// For the input, the weight and the output.
  std::array<Exact, 3> define() const {
    std::array exact{Exact(given.input), Exact(given.weight), Exact(given.output)};
    const auto x = values_of(given.input);
    const auto w = values_of(given.weight);
    const auto y = values_of(given.output);
    const std::int64_t channels = shape.groups * shape.output_channels;
    for (std::int64_t pixel = 0; pixel < shape.output_pixels(); ++pixel) {
      for (std::int64_t tap = 0; tap < shape.taps(); ++tap) {
        const std::int64_t met = input_pixel(pixel, tap);
        for (std::int64_t plane = 0; plane < shape.batch * channels && met >= 0; ++plane) {
          const std::int64_t o = plane * shape.output_pixels() + pixel;
          for (std::int64_t c = 0; c < shape.input_channels; ++c) {
            const std::int64_t i =
                (plane / shape.output_channels * shape.input_channels + c) * shape.input_pixels() +
                met;
            const std::int64_t k =
                (plane % channels * shape.input_channels + c) * shape.taps() + tap;
            exact[0].add(i, w[k] * y[o]);
            exact[1].add(k, x[i] * y[o]);
            exact[2].add(o, x[i] * w[k]);
          }
        }
      }
    }
    return exact;
  }

  /// -1 in the padding.
  std::int64_t input_pixel(std::int64_t output, std::int64_t tap) const {
    std::int64_t pixel = 0;
    std::int64_t stride = 1;
    for (int i = 2; i >= 0; --i) {
      const ConvolutionAxis& a = shape.axes[i];
      const std::int64_t at = output % a.output * a.stride + tap % a.taps * a.dilation - a.padding;
      if (at < 0 || at >= a.input) return -1;
      pixel += at * stride;
      stride *= a.input;
      output /= a.output;
      tap /= a.taps;
    }
    return pixel;
  }

  Convolution shape;
  Tensors given;
};

/// Whether each element is the exact one, rounded once, give or take `noise` times the norm of its
/// own terms.
testing::AssertionResult rounds(const Buffer& made, const Exact& exact, double noise) {
  const DType dtype = made.view().dtype;
  for (std::size_t i = 0; i < exact.sums.size(); ++i) {
    const double value = made.get(0, i);
    const double sum = exact.sums[i];
    const double slack = noise * std::sqrt(exact.squares[i]);
    const bool right = std::isfinite(sum) ? value >= rounded(dtype, sum - slack) &&
                                                value <= rounded(dtype, sum + slack)
                                          : value == sum || (std::isnan(value) && std::isnan(sum));
    if (!right)
      return testing::AssertionFailure() << "element " << i << " is " << value << ", not " << sum;
  }
  return testing::AssertionSuccess();
}

/// For 16 bits, an eighth of float16's rounding.
double usual_noise(DType dtype) { return dtype == DType::kFloat32 ? 3e-6 : 0x1p-14; }

void check(const Case& problem, const Tensors& made, double noise) {
  const auto exact = problem.define();
  EXPECT_TRUE(rounds(made.input, exact[0], noise)) << "of the input";
  EXPECT_TRUE(rounds(made.weight, exact[1], noise)) << "of the weight";
  EXPECT_TRUE(rounds(made.output, exact[2], noise)) << "of the output";
}

void check_on_any_threads(const Case& problem, const Context& one, const Context& many) {
  const Tensors made = problem.run(many);
  check(problem, made, usual_noise(problem.shape.dtype));
  const Tensors alone = problem.run(one);
  EXPECT_TRUE(made.input.raw() == alone.input.raw());
  EXPECT_TRUE(made.weight.raw() == alone.weight.raw());
  EXPECT_TRUE(made.output.raw() == alone.output.raw());
}

/// Large enough for Winograd's method to be the fastest, on all but tiles.
Convolution tiled(DType dtype) {
  return {dtype, 1, 1, 32, 32, {{{}, axis(15, 3, 1, 1), axis(16, 3, 1, 1)}}};
}

TEST_P(Convolutions, MatchTheDefinition) {
  const std::vector<Convolution> shapes{
      {{}, 2, 1, 13, 14, {{{}, axis(9, 3, 1, 1), axis(11, 3, 1, 1)}}},
      {{}, 1, 1, 3, 13, {{{}, axis(37, 7, 2, 3), axis(41, 7, 2, 3)}}},
      {{}, 2, 1, 300, 13, {{{}, axis(3, 1), axis(5, 1)}}},
      {{}, 1, 1, 13, 101, {{{}, axis(9, 1, 2), axis(7, 1, 2)}}},
      {{}, 1, 1, 101, 14, {{{}, axis(8, 2, 2), axis(6, 2, 2)}}},
      {{}, 2, 1, 2, 13, {{{}, axis(35, 17, 17), axis(52, 17, 17)}}},
      {{}, 1, 1, 13, 5, {{{}, {}, axis(1100, 3, 1, 400, 400)}}},
      {{}, 3, 2, 5, 14, {{axis(5, 2, 2, 1), axis(6, 3, 1, 2, 2), axis(10, 2, 3)}}},
      {{}, 1, 1, 5, 5, {{axis(6, 3, 1, 1), axis(5, 1), axis(7, 1)}}},
      {{}, 2, 70, 1, 1, {{{}, axis(7, 3, 1, 1), axis(7, 3, 1, 1)}}},
      {{}, 2, 3, 1, 2, {{{}, axis(97, 3, 2, 1), axis(93, 5, 2, 2)}}},
      {{}, 2, 2, 1, 1, {{axis(3, 2), axis(19, 7, 1, 3), axis(11, 4, 1, 2)}}},
      {{}, 1, 2, 1, 3, {{{}, axis(43, 5, 1, 2), axis(101, 3, 2, 1)}}},
      {{}, 7, 1, 3, 19, {{axis(2, 2, 2), axis(5, 5, 5), axis(3, 3)}}},
      {{}, 2, 5, 1, 1, {{{}, {}, axis(4500, 4, 1, 3)}}},
      {{}, 1, 2, 9, 3, {{{}, axis(13, 3, 1, 1), axis(9, 3, 1, 1)}}},
      {{}, 1, 1, 13, 4, {{{}, axis(3, 1, 5, 4), axis(2, 2, 7, 3)}}}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << "shape " << i << ", " << name(dtype));
      Convolution shape = shapes[i];
      shape.dtype = dtype;
      check_on_any_threads(Case(shape, random), context(1), context());
    }
  }
}

TEST_P(Convolutions, MatchItAtRandomShapes) {
  const auto up_to = [&](std::int64_t most) {
    return static_cast<std::int64_t>(random() % most) + 1;
  };
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    Convolution shape{kFloatTypes[round % 3], up_to(2), up_to(2), up_to(20), up_to(20)};
    for (std::int64_t i = 3 - up_to(3); i < 3; ++i) {
      const std::int64_t taps = up_to(3);
      const std::int64_t dilation = up_to(3);
      shape.axes[i] = axis((taps - 1) * dilation + up_to(i == 2 ? 20 : 4), taps, up_to(3),
                           up_to(3) - 1, dilation);
    }
    const Case problem(shape, random);
    check(problem, problem.run(context()), usual_noise(shape.dtype));
  }
}

TEST_P(Convolutions, BothTilesMatchTheDefinition) {
  const std::vector<Convolution> shapes{
      {DType::kFloat16, 2, 2, 7, 19, {{{}, axis(7, 3, 1, 1), axis(37, 3, 1, 1)}}},
      {DType::kBFloat16, 1, 1, 133, 9, {{{}, axis(7, 3), axis(6, 3, 1, 2)}}},
      {DType::kFloat16, 1, 1, 9, 133, {{{}, axis(5, 3, 1, 2), axis(9, 3)}}},
      {DType::kFloat16, 2, 1, 6, 5, {{axis(5, 3, 1, 1), axis(21, 3, 1, 1), axis(18, 3, 1, 1)}}}};
  for (const Convolution& shape : shapes) {
    const Case problem(shape, random);
    const std::vector<float> bias(512);
    const Context where = context();
    const Tensors& given = problem.given;
    const convolution::Pass forward{shape, false, elements_of(given.input), kernel_table(where.isa),
                                    where};
    const convolution::Pass backward{shape, true, elements_of(given.output), forward.table, where};
    for (const std::int64_t side : {2, 4}) {
      SCOPED_TRACE(testing::Message() << shape.input_channels << " channels, side " << side);
      const Tensors made(shape);
      ASSERT_TRUE(convolve_tiles(forward, {forward, side},
                                 {elements_of(given.weight), bias.data(), made.output.data()}));
      ASSERT_TRUE(convolve_tiles(backward, {backward, side},
                                 {elements_of(given.weight), bias.data(), made.input.data()}));
      ASSERT_TRUE(
          fit_tiles(forward, {forward, side}, elements_of(given.output), made.weight.data()));
      check(problem, made, usual_noise(shape.dtype));
    }
  }
}

TEST_P(Convolutions, OverlapAddMatchesTheDefinition) {
  const std::vector<Convolution> shapes{
      {DType::kFloat16, 2, 2, 3, 5, {{{}, axis(7, 4), axis(203, 200)}}},
      {DType::kBFloat16, 1, 1, 1, 7, {{{}, {}, axis(4003, 21, 6, 9)}}},
      {DType::kFloat32, 1, 1, 2, 3, {{{}, {}, axis(1601, 2, 5, 700)}}},
      {DType::kFloat32, 1, 1, 2, 3, {{{}, axis(66, 3, 2, 1), axis(35, 2, 2, 3, 3)}}},
      {DType::kFloat16, 1, 1, 2, 2, {{axis(30, 2, 1, 1), axis(6, 3, 2, 0, 2), axis(17, 3, 1, 1)}}}};
  for (const Convolution& shape : shapes) {
    const Case problem(shape, random);
    const Context where = context();
    const std::vector<float> bias(512);
    const Tensors made(shape);
    convolution::overlap_add(
        {shape, true, elements_of(problem.given.output), kernel_table(where.isa), where},
        {elements_of(problem.given.weight), bias.data(), made.input.data()});
    EXPECT_TRUE(rounds(made.input, problem.define()[0], usual_noise(shape.dtype)))
        << shape.axes[2].input;
  }
}

TEST_P(Convolutions, TilesDoNotDependOnThreads) {
  for (const DType dtype : kFloatTypes)
    check_on_any_threads(Case(tiled(dtype), random), context(1), context(5));
}

TEST_P(Convolutions, SmallIntegersAreExact) {
  for (const DType dtype : kFloatTypes) {
    Case problem(tiled(dtype), random);
    for (Buffer* buffer : {&problem.given.input, &problem.given.weight, &problem.given.output}) {
      for (std::int64_t i = 0; i < buffer->view().columns; ++i)
        buffer->set(0, i, std::round(4 * buffer->get(0, i)));
    }
    check(problem, problem.run(context()), 0);
  }
}

TEST_P(Convolutions, AnOutlierStaysInItsWindows) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Convolution depthwise{DType::kFloat16, 1, 2, 1, 1, {{{}, axis(15, 3), axis(16, 3)}}};
  for (const Convolution& shape : {tiled(DType::kFloat16), depthwise}) {
    for (const double outlier : {kInfinity, std::nan(""), 60000.0}) {
      SCOPED_TRACE(outlier);
      Case problem(shape, random);
      problem.given.input.set(0, 5 * 16, outlier);
      problem.given.output.set(0, shape.output_pixels() + 7 * shape.axes[2].output + 6, -outlier);
      const Tensors made = problem.run(context());
      auto exact = problem.define();
      // The nine gradients of one filter share their rounding errors.
      for (std::int64_t i = 0; i < shape.weights() && std::isfinite(outlier); i += 9) {
        const auto filter = std::span(exact[1].squares).subspan(i, 9);
        std::ranges::fill(filter, std::ranges::max(filter));
      }
      EXPECT_TRUE(rounds(made.input, exact[0], usual_noise(shape.dtype)));
      EXPECT_TRUE(rounds(made.weight, exact[1], usual_noise(shape.dtype)));
      EXPECT_TRUE(rounds(made.output, exact[2], usual_noise(shape.dtype)));
    }
  }
}

TEST_P(Convolutions, NothingPassesAMaskedTap) {
  for (const ConvolutionAxis& first : {ConvolutionAxis{}, axis(2, 3, 1, 1)}) {
    SCOPED_TRACE(first.taps);
    Convolution shape = tiled(DType::kFloat32);
    shape.axes[0] = first;
    Case problem(shape, random);
    for (std::int64_t i = 0; i < shape.weights(); ++i) {
      if (i % shape.taps() > shape.taps() / 2) problem.given.weight.set(0, i, 0);
    }
    problem.given.output.fill(0).set(0, 7 * 16 + 6, 1);
    EXPECT_TRUE(rounds(problem.run(context()).input, problem.define()[0], 0));
  }
}

TEST_P(Convolutions, SumChannels) {
  for (const DType dtype : kFloatTypes) {
    Buffer planes(dtype, 6, 4203);
    planes.fill(random, 0, 1);
    const Buffer sums(dtype, 1, 3);
    Exact exact(sums);
    for (std::int64_t i = 0; i < 6 * 4203; ++i) exact.add(i % 3, planes.get(i % 6, i / 6));
    sum_channels(planes.view(), 3, sums.data(), context());
    EXPECT_TRUE(rounds(sums, exact, 2e-5));
  }
}

}  // namespace
}  // namespace foothill::test
