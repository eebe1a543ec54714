// The operators behind foothill.quantize. They are no chip's, and also take CPU tensors.
//
// A quantised tensor is `codes * (block_scales * scale)`, with blocks along its last dimension. The
// dtype of the block scales gives their length: 32 for E8M0 and 16 for E4M3.

#include <c10/util/accumulate.h>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scaled_matmul.h"
#include "kernels/quantize/scales.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::recipes {
namespace {

using c10::ValueError;

constexpr std::int64_t kNvfp4Block = 16;
constexpr float kFloat8Largest = traits(Code::kE4M3).largest;
constexpr float kFloat4Largest = traits(Code::kE2M1).largest;

/// The tensors of one call may be on the CPU and on an npu, since both are host memory.
Tensor host_tensor(const Call& call, Name name) {
  if (!call.given(name)) return {};
  const Tensor& x = call[name].toTensor();
  call.require<ValueError>(x.layout() == at::kStrided && (x.is_cpu() || x.is_privateuseone()),
                           name.text, " must be a strided tensor on the CPU or an npu, but got ",
                           x.layout(), " on ", x.device());
  return x;
}

c10::ScalarType checked_float(const Call& call, const char* name, c10::ScalarType dtype) {
  call.require<c10::TypeError>(std::ranges::count(kFloats, dtype) > 0, name,
                               " must be float32, float16 or bfloat16, but got ",
                               dtype_name(dtype));
  return dtype;
}

/// A tensor like `like`, whose last dimension is `last`.
Tensor new_rows(const Tensor& like, std::int64_t last, c10::ScalarType dtype) {
  return like.new_empty_symint(replace_last(like, 1, {last}), dtype);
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

float quantize_delayed(const Matrix& x, const MutableCodes& y, const Tensor& history,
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
Results quantize_by_recipe(const Call& call) {
  const std::string_view recipe = call.word(
      "recipe", {"fp8_current_scaling", "fp8_delayed_scaling", "mxfp8", "mxfp4", "nvfp4"});
  const bool delayed = recipe == "fp8_delayed_scaling";
  const bool nvfp4 = recipe == "nvfp4";
  const bool mx = recipe.starts_with("mx");
  const Tensor x = host_tensor(call, "x");
  call.require<ValueError>(x.defined(), "x must be a tensor, but got None");
  checked_float(call, "x", x.scalar_type());
  call.require<ValueError>(x.dim() > 0, "x must have a dimension, but got a scalar");
  const Tensor history = host_tensor(call, "amax_history");
  const std::int64_t margin = call.integer("margin");
  call.require<ValueError>(delayed || (!history.defined() && margin == 0),
                           "amax_history and margin belong to fp8_delayed_scaling, but got ",
                           recipe);
  call.require<ValueError>(margin >= 0 && margin <= 16, "margin must be 0 to 16, but got ", margin);
  if (history.defined() &&
      (history.dtype() != at::kFloat || history.dim() != 1 || history.numel() == 0)) {
    call.fail<ValueError>("amax_history must be a float32 vector, and not empty, but got ",
                          dtype_name(history.scalar_type()), " ", history.sizes());
  }

  const Code code = nvfp4 || recipe == "mxfp4" ? Code::kE2M1 : Code::kE4M3;
  const Tensor dense = x.contiguous();
  const Matrix values = rows_of(dense, x.size(-1));
  const std::int64_t blocks = mx || nvfp4 ? ceil_div(x.size(-1), mx ? kMxBlock : kNvfp4Block) : 0;
  const Tensor codes =
      new_rows(x, ceil_div(x.size(-1), 8 / traits(code).bits), element_type(code).carrier);
  const Tensor block_scales = new_rows(x, blocks, mx ? at::kFloat8_e8m0fnu : at::kFloat8_e4m3fn);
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
  QuantizedRows(const Call& call, Name codes_name, Name scales_name, Name columns_name)
      : dense_(host_tensor(call, codes_name)) {
    const auto require = [&](bool holds) {
      call.require<ValueError>(holds, "these are not the parts of a quantised tensor");
    };
    const std::int64_t columns = call.integer(columns_name);
    require(dense_.defined() && dense_.dim() > 0 && columns >= 0);
    dense_ = dense_.contiguous();
    const Code code = dense_.scalar_type() == at::kByte ? Code::kE2M1 : Code::kE4M3;
    const std::int64_t rows = c10::multiply_integers(dense_.sizes().slice(0, dense_.dim() - 1));
    rows_.codes = {dense_.const_data_ptr(), code, rows, columns};
    require(dense_.scalar_type() == element_type(code).carrier &&
            dense_.size(-1) == rows_.codes.row_bytes);
    const Tensor block_scales = host_tensor(call, scales_name);
    if (!block_scales.defined()) return;
    const bool mx = block_scales.scalar_type() == at::kFloat8_e8m0fnu;
    const std::int64_t block = mx ? kMxBlock : kNvfp4Block;
    require((mx || block_scales.scalar_type() == at::kFloat8_e4m3fn) &&
            block_scales.numel() == rows * ceil_div(columns, block));
    scales_ = floats_of(block_scales);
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
  Tensor dense_;
  std::vector<float> scales_;
  ScaledCodes rows_;
};

Results dequantize_parts(const Call& call) {
  const c10::ScalarType dtype = checked_float(call, "dtype", call["dtype"].toScalarType());
  QuantizedRows rows(call, "codes", "block_scales", "columns");
  rows.multiply_scales(call.single("scale"));
  const ScaledCodes in = rows.view();
  const Tensor out = new_rows(call["codes"].toTensor(), in.codes.columns, dtype);
  dequantize(in.codes, {in.scale}, mutable_rows_of(out, in.codes.columns), kernel_context());
  return {out};
}

/// The product of two such tensors as matrices, with all but their last dimension as the rows.
Results multiply_parts(const Call& call) {
  const c10::ScalarType dtype = checked_float(call, "dtype", call["dtype"].toScalarType());
  const QuantizedRows left_rows(call, "a", "a_block_scales", "a_columns");
  const QuantizedRows right_rows(call, "b", "b_block_scales", "b_columns");
  const ScaledCodes left = left_rows.view(call.flag("a_transposed"));
  const ScaledCodes right = right_rows.view(call.flag("b_transposed"));
  for (const char* name : {"a", "b"}) call.tensor(name);  // They are on one device.
  call.require<ValueError>(left.columns() == right.rows(), "a product needs the same k, but got ",
                           left.columns(), " and ", right.rows());
  const Tensor out = call.empty({left.rows(), right.columns()}, dtype);
  const auto a_scale = call.single("a_scale");
  const auto b_scale = call.single("b_scale");
  decoding_matmul(
      left, right.weights(), DType::kBFloat16, mutable_rows_of(out, right.columns()),
      {.column_scale = {&b_scale, DType::kFloat32, 0}, .row_scale = {&a_scale, DType::kFloat32, 0}},
      kernel_context());
  return {out};
}

Operator on_cpu_or_npu(const char* schema, Results (*run)(const Call&)) {
  return {
      .schema = schema, .run = run, .tuned = true, .any_device = true, .name = "foothill.quantize"};
}

const Operators kOperators{
    on_cpu_or_npu("foothill::_quantize(Tensor x, str recipe, Tensor(a!)? amax_history, int margin) "
                  "-> (Tensor, Tensor, float)",
                  quantize_by_recipe),
    on_cpu_or_npu("foothill::_dequantize(Tensor codes, Tensor? block_scales, int columns, "
                  "float scale, ScalarType dtype) -> Tensor",
                  dequantize_parts),
    on_cpu_or_npu("foothill::_quantized_matmul(Tensor a, Tensor? a_block_scales, int a_columns, "
                  "float a_scale, bool a_transposed, Tensor b, Tensor? b_block_scales, "
                  "int b_columns, float b_scale, bool b_transposed, ScalarType dtype) -> Tensor",
                  multiply_parts),
};

}  // namespace
}  // namespace foothill::npu::recipes
