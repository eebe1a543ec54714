// The operators behind foothill.quantize. They are no chip's, and also take CPU tensors.
//
// A quantised tensor is `codes * (block_scales * scale)`, with blocks along its last dimension. The
// dtype of the block scales gives their length: 32 for E8M0 and 16 for E4M3.

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>

#include "kernels/quantize/decoding_matmul.h"
#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::recipes {
namespace {

constexpr const char* kOp = "foothill.quantize";
constexpr std::int64_t kNvfp4Block = 16;
constexpr float kFloat8Largest = traits(Code::kE4M3).largest;
constexpr float kFloat4Largest = traits(Code::kE2M1).largest;

bool is_in_host_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided &&
         (tensor.is_cpu() || tensor.is_privateuseone());
}

void check_float(const char* argument, c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, kOp, ": ",
                   argument, " must be float32, float16 or bfloat16, but got ", dtype_name(dtype));
}

/// A tensor like `like`, whose last dimension is `last`.
at::Tensor new_rows(const at::Tensor& like, std::int64_t last, c10::ScalarType dtype) {
  c10::DimVector shape(like.sizes());
  shape.back() = last;
  return at::empty(shape, at::device(like.device()).dtype(dtype));
}

float largest_magnitude(const Matrix& x) {
  const Matrix flat{x.data, x.dtype, 1, x.rows * x.columns};
  return measure({flat}, Extreme::kMagnitude, 0, kernel_context());
}

/// Each recipe fills `y` and gives the tensor's scale.
float quantize_current(const Matrix& x, const MutableCodes& y) {
  const float scale = largest_magnitude(x) / kFloat8Largest;
  const float divisor = divisor_for(scale);
  quantize({x}, {.scale = Grid::shared(&divisor), .divide = true}, y, kernel_context());
  return scale;
}

float quantize_delayed(const Matrix& x, const MutableCodes& y, const at::Tensor& history,
                       std::int64_t margin) {
  float earlier = 0;
  if (history.defined()) {
    // An overflow in one step must not ruin all that follow it.
    for (const float amax : floats_of(history)) {
      if (std::isfinite(amax)) earlier = std::max(earlier, amax);
    }
    auto* entries = output_data<float>(history);
    const std::int64_t stride = history.stride(0);
    for (std::int64_t i = history.size(0) - 1; i > 0; --i) {
      entries[i * stride] = entries[(i - 1) * stride];
    }
    entries[0] = largest_magnitude(x);
  }
  const float fitted = std::ldexp(kFloat8Largest / earlier, static_cast<int>(-margin));
  const float multiplier = earlier == 0 ? 1 : std::min(fitted, std::numeric_limits<float>::max());
  quantize({x}, {Grid::shared(&multiplier)}, y, kernel_context());
  return 1 / multiplier;
}

float quantize_mx(const Matrix& x, const MutableCodes& y, const MutableCodes& block_scales) {
  const auto choose = [&](const MeasuredBlocks& blocks) {
    std::byte* next = block_scales.at(blocks.row, blocks.first_column);
    for (float& value : blocks.highest) {
      const std::uint8_t scale = mx_scale(value, y.code);
      *next++ = std::byte{scale};
      value = mx_reciprocal(scale);
    }
  };
  quantize_blocks({x}, {.block = {1, kMxBlock}, .choose = choose, .divide = false}, y,
                  kernel_context());
  return 1;
}

float quantize_nvfp4(const Matrix& x, const MutableCodes& y, const MutableCodes& block_scales) {
  const Context context = kernel_context();
  const QuantizeTable& steps = kernel_table(context.isa).quantize;
  const float scale = largest_magnitude(x) / (kFloat8Largest * kFloat4Largest);
  const float divisor = divisor_for(scale * kFloat4Largest);
  const auto choose = [&](const MeasuredBlocks& blocks) {
    float* values = blocks.highest.data();
    const std::int64_t count = std::ssize(blocks.highest);
    std::byte* codes = block_scales.at(blocks.row, blocks.first_column);
    steps.encode(values, count, {.scale = {&divisor, true}, .divide = true}, Code::kE4M3, codes);
    steps.decode(codes, Code::kE4M3, count, values);
    for (float& value : blocks.highest) value = divisor_for(value * scale);
  };
  quantize_blocks({x}, {{1, kNvfp4Block}, choose}, y, context);
  return scale;
}

/// The codes, the block scales (with no columns for the FP8 recipes) and the tensor's scale.
std::tuple<at::Tensor, at::Tensor, double> quantize_by_recipe(
    const at::Tensor& x, std::string_view recipe, const std::optional<at::Tensor>& amax_history,
    std::int64_t margin) {
  TORCH_CHECK_VALUE(is_in_host_memory(x), kOp, ": x must be a strided tensor on the CPU or an npu");
  check_float("x", x.scalar_type());
  TORCH_CHECK_VALUE(x.dim() > 0, kOp, ": x must have a dimension, but got a scalar");
  const at::Tensor& history = or_undefined(amax_history);
  const bool delayed = recipe == "fp8_delayed_scaling";
  TORCH_CHECK_VALUE(delayed || (!history.defined() && margin == 0), kOp,
                    ": amax_history and margin belong to fp8_delayed_scaling, but got ", recipe);
  TORCH_CHECK_VALUE(margin >= 0 && margin <= 16, kOp, ": margin must be 0 to 16, but got ", margin);
  TORCH_CHECK_VALUE(
      !history.defined() || (is_in_host_memory(history) && history.scalar_type() == at::kFloat &&
                             history.dim() == 1 && history.numel() > 0),
      kOp, ": amax_history must be a float32 vector on the CPU or an npu, and not empty, but got ",
      dtype_name(history.scalar_type()), " ", history.sizes(), " on ", history.device());

  const bool nvfp4 = recipe == "nvfp4";
  const bool mx = recipe == "mxfp8" || recipe == "mxfp4";
  TORCH_CHECK_VALUE(delayed || nvfp4 || mx || recipe == "fp8_current_scaling", kOp,
                    ": there is no recipe '", recipe, "'");
  const Code code = nvfp4 || recipe == "mxfp4" ? Code::kE2M1 : Code::kE4M3;
  const at::Tensor dense = x.contiguous();
  const Matrix values = rows_of(dense, x.size(-1));
  const std::int64_t blocks = mx || nvfp4 ? ceil_div(x.size(-1), mx ? kMxBlock : kNvfp4Block) : 0;
  at::Tensor codes =
      new_rows(x, ceil_div(x.size(-1), 8 / traits(code).bits), element_type(code).carrier);
  at::Tensor block_scales = new_rows(x, blocks, mx ? at::kFloat8_e8m0fnu : at::kFloat8_e4m3fn);
  const MutableCodes y{output_data(codes), code, values.rows, values.columns};
  const MutableCodes of_blocks{output_data(block_scales), mx ? Code::kE8M0 : Code::kE4M3,
                               values.rows, blocks};
  const float scale = mx        ? quantize_mx(values, y, of_blocks)
                      : nvfp4   ? quantize_nvfp4(values, y, of_blocks)
                      : delayed ? quantize_delayed(values, y, history, margin)
                                : quantize_current(values, y);
  return {codes, block_scales, scale};
}

/// The rows of a quantised tensor, without the tensor's scale.
class QuantizedRows {
 public:
  QuantizedRows(const at::Tensor& codes, const std::optional<at::Tensor>& block_scales,
                std::int64_t columns) {
    const auto broken = [] {
      return c10::str(kOp, ": these are not the parts of a quantised tensor");
    };
    TORCH_CHECK_VALUE(is_in_host_memory(codes) && codes.dim() > 0 && columns >= 0, broken());
    const Code code = codes.scalar_type() == at::kByte ? Code::kE2M1 : Code::kE4M3;
    dense_ = codes.contiguous();
    rows_.codes = {dense_.const_data_ptr(), code,
                   c10::multiply_integers(codes.sizes().slice(0, codes.dim() - 1)), columns};
    TORCH_CHECK_VALUE(codes.scalar_type() == element_type(code).carrier &&
                          codes.size(-1) == rows_.codes.row_bytes,
                      broken());
    if (!block_scales) return;
    const bool mx = block_scales->scalar_type() == at::kFloat8_e8m0fnu;
    const std::int64_t block = mx ? kMxBlock : kNvfp4Block;
    TORCH_CHECK_VALUE(is_in_host_memory(*block_scales) &&
                          (mx || block_scales->scalar_type() == at::kFloat8_e4m3fn) &&
                          block_scales->numel() == rows_.codes.rows * ceil_div(columns, block),
                      broken());
    scales_ = floats_of(*block_scales);
    rows_.scale = {scales_.data(), ceil_div(columns, block), 1, {1, block}};
  }

  void multiply_scales(float scale) {
    for (float& value : scales_) value *= scale;
    if (!scales_.empty()) return;
    scales_ = {scale};
    rows_.scale = Grid::shared(scales_.data());
  }

  ScaledCodes view(bool transposed = false) const { return {rows_.codes, rows_.scale, transposed}; }

 private:
  at::Tensor dense_;
  std::vector<float> scales_;
  ScaledCodes rows_;
};

at::Tensor dequantize_parts(const at::Tensor& codes, const std::optional<at::Tensor>& block_scales,
                            std::int64_t columns, double scale, c10::ScalarType dtype) {
  check_float("dtype", dtype);
  QuantizedRows rows(codes, block_scales, columns);
  rows.multiply_scales(static_cast<float>(scale));
  at::Tensor out = new_rows(codes, columns, dtype);
  dequantize(rows.view().codes, {rows.view().scale}, mutable_rows_of(out, columns),
             kernel_context());
  return out;
}

/// The product of two such tensors as matrices, with all but their last dimension as the rows.
at::Tensor multiply_parts(const at::Tensor& a, const std::optional<at::Tensor>& a_block_scales,
                          std::int64_t a_columns, double a_scale, bool a_transposed,
                          const at::Tensor& b, const std::optional<at::Tensor>& b_block_scales,
                          std::int64_t b_columns, double b_scale, bool b_transposed,
                          c10::ScalarType dtype) {
  check_float("dtype", dtype);
  const QuantizedRows left_rows(a, a_block_scales, a_columns);
  const QuantizedRows right_rows(b, b_block_scales, b_columns);
  const ScaledCodes left = left_rows.view(a_transposed);
  const ScaledCodes right = right_rows.view(b_transposed);
  TORCH_CHECK(a.device() == b.device(), kOp, ": Expected all tensors to be on the same device, ",
              "but got ", a.device(), " and ", b.device());
  TORCH_CHECK_VALUE(left.columns() == right.rows(), kOp, ": a product needs the same k, but got ",
                    left.columns(), " and ", right.rows());
  at::Tensor out = at::empty({left.rows(), right.columns()}, at::device(a.device()).dtype(dtype));
  const std::array scales{static_cast<float>(a_scale), static_cast<float>(b_scale)};
  decoding_matmul(left, right, DType::kBFloat16, mutable_rows_of(out, right.columns()),
                  {.column_scale = {&scales[1], DType::kFloat32, 0},
                   .row_scale = {&scales[0], DType::kFloat32, 0}},
                  kernel_context());
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foothill, m) {
  m.def(
      "_quantize(Tensor x, str recipe, Tensor(a!)? amax_history, int margin) "
      "-> (Tensor, Tensor, float)",
      on_any_device(TORCH_FN(quantize_by_recipe)));
  m.def(
      "_dequantize(Tensor codes, Tensor? block_scales, int columns, float scale, "
      "ScalarType dtype) -> Tensor",
      on_any_device(TORCH_FN(dequantize_parts)));
  m.def(
      "_quantized_matmul(Tensor a, Tensor? a_block_scales, int a_columns, float a_scale, "
      "bool a_transposed, Tensor b, Tensor? b_block_scales, int b_columns, float b_scale, "
      "bool b_transposed, ScalarType dtype) -> Tensor",
      on_any_device(TORCH_FN(multiply_parts)));
}

}  // namespace foothill::npu::recipes
