#include "kernels/convolution/convolution.h"

#include <algorithm>
#include <vector>

#include "foothill/matmul.h"
#include "kernels/convolution/direct.h"
#include "kernels/convolution/overlap_add.h"
#include "kernels/convolution/window.h"
#include "kernels/convolution/winograd.h"
#include "kernels/views.h"
#include "support/parallel.h"

namespace foothill {
namespace convolution {
namespace {

bool is_pointwise(const ConvolutionAxis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
}

/// The same convolution with the longest rows: pointwise axes are joined, or dropped if of size 1.
Convolution simplified(const Convolution& given) {
  Convolution shape = given;
  shape.axes = {};
  int kept = 3;
  for (int i = 2; i >= 0; --i) {
    const ConvolutionAxis& axis = given.axes[i];
    if (is_pointwise(axis) && axis.input == 1) continue;
    if (is_pointwise(axis) && kept < 3 && is_pointwise(shape.axes[kept])) {
      shape.axes[kept].output = shape.axes[kept].input *= axis.input;
    } else {
      shape.axes[--kept] = axis;
    }
  }
  return shape;
}

/// Whether each filter covers a whole image, which makes the convolution a linear layer.
bool is_linear(const Convolution& shape) {
  return shape.groups == 1 && std::ranges::all_of(shape.axes, [](const ConvolutionAxis& axis) {
           return axis.output == 1 && axis.input == axis.taps && axis.padding == 0 &&
                  (axis.dilation == 1 || axis.taps == 1);
         });
}

/// A tensor of a linear layer, with a row for each of its first index.
Matrix as_rows(const Elements& tensor, std::int64_t rows) {
  return {tensor.data, tensor.dtype, rows, tensor.size / rows};
}

void apply_linear(const Pass& pass, const Operands& operands) {
  const Convolution& shape = pass.shape;
  const Matrix weights = as_rows(operands.weights, shape.output_channels);
  const std::int64_t pixels = pass.target_pixels();
  std::vector<float> bias(pass.target_channels() * pixels);
  for (std::int64_t i = 0; i < pass.target_channels(); ++i) {
    std::fill_n(&bias[i * pixels], pixels, operands.bias[i]);
  }
  matmul(as_rows(pass.source, shape.batch), pass.transposed ? weights : weights.transposed(),
         {operands.target, shape.dtype, shape.batch, std::ssize(bias)}, {.bias = {bias.data()}},
         pass.context);
}

Elements inputs(const Convolution& shape, const void* data) {
  return {data, shape.dtype,
          shape.batch * shape.groups * shape.input_channels * shape.input_pixels()};
}

Elements outputs(const Convolution& shape, const void* data) {
  return {data, shape.dtype,
          shape.batch * shape.groups * shape.output_channels * shape.output_pixels()};
}

void run_pass(const Pass& pass, const void* weight, const Vector& bias, void* target) {
  const std::int64_t channels = pass.shape.groups * pass.target_channels();
  std::vector<float> dense_bias(channels + kSpareFloats);
  if (bias) gather(pass.table, bias, channels, DType::kFloat32, dense_bias.data());
  const Operands operands{
      {weight, pass.shape.dtype, pass.shape.weights()}, dense_bias.data(), target};
  if (is_linear(pass.shape)) return apply_linear(pass, operands);
  const std::int64_t side = choose_tile_side(pass);
  if (side != 0 && convolve_tiles(pass, Tiling(pass, side), operands)) return;
  if (prefers_overlap_add(pass)) return overlap_add(pass, operands);
  const auto run = pass.target_channels() <= kMaxStencilRows ? apply_stencils : multiply_boxes;
  for (std::int64_t z = 0; z < Window::phases(pass, 0); ++z) {
    for (std::int64_t y = 0; y < Window::phases(pass, 1); ++y) run(pass, operands, {z, y});
  }
}

}  // namespace
}  // namespace convolution

void convolve(const Convolution& shape, const void* input, const void* weight, const Vector& bias,
              void* output, const Context& context) {
  convolution::run_pass({convolution::simplified(shape), false, convolution::inputs(shape, input),
                         kernel_table(context.isa), context},
                        weight, bias, output);
}

void convolve_transposed(const Convolution& shape, const void* output, const void* weight,
                         const Vector& bias, void* input, const Context& context) {
  convolution::run_pass({convolution::simplified(shape), true, convolution::outputs(shape, output),
                         kernel_table(context.isa), context},
                        weight, bias, input);
}

void convolution_weight_gradient(const Convolution& shape, const void* input, const void* output,
                                 void* weight, const Context& context) {
  using namespace convolution;
  const Convolution simple = simplified(shape);
  const Pass pass{simple, false, inputs(shape, input), kernel_table(context.isa), context};
  const Elements target = outputs(shape, output);
  if (is_linear(shape)) {
    const Matrix images = as_rows(pass.source, shape.batch);
    return matmul(as_rows(target, shape.batch).transposed(), images,
                  {weight, shape.dtype, shape.output_channels, images.columns}, {}, context);
  }
  // In tiles, a filter's nine gradients share their rounding errors, which float32 would show.
  const std::int64_t side = shape.dtype == DType::kFloat32 ? 0 : choose_tile_side(pass);
  if (side == 0 || !fit_tiles(pass, Tiling(pass, side), target, weight))
    fit_directly(pass, target, weight);
}

void sum_channels(const Matrix& planes, std::int64_t channels, void* sums, const Context& context) {
  constexpr std::int64_t kPiece = 4096;
  const KernelTable& table = kernel_table(context.isa);
  std::vector<float> wide(channels);
  const std::int64_t batch = planes.rows / channels;
  const double cycles = static_cast<double>(batch * (planes.columns + 128)) / 8;
  for_each_range(context, channels, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      double total = 0;
      for (std::int64_t row = channel; row < planes.rows; row += channels) {
        for (std::int64_t first = 0; first < planes.columns; first += kPiece) {
          total += table.convolution.window.sum(planes.dtype, planes.at(row, first),
                                                std::min(kPiece, planes.columns - first));
        }
      }
      wide[channel] = static_cast<float>(total);
    }
  });
  table.convert(wide.data(), DType::kFloat32, sums, planes.dtype, channels);
}

}  // namespace foothill
