#include "torch/ops/matmul/quant_operand.h"

#include "support/quant_param.h"

namespace foothill::npu {
namespace quant_operand {
namespace {

std::vector<float> fields(const Tensor& params, float (*of_word)(std::int64_t),
                          float (*of_float)(float)) {
  if (!params.defined() || params.is_floating_point()) {
    std::vector<float> values = floats_of(params);
    std::ranges::transform(values, values.begin(), of_float);
    return values;
  }
  const Tensor dense = params.contiguous();
  const auto* words = static_cast<const std::int64_t*>(dense.const_data_ptr());
  std::vector<float> values(dense.numel());
  std::transform(words, words + values.size(), values.begin(), of_word);
  return values;
}

}  // namespace
}  // namespace quant_operand

std::int64_t QuantOperand::codes_per_element() const {
  const bool packed = traits(code).bits == 4 && tensor.scalar_type() != at::kQUInt4x2;
  return packed ? 2 * tensor.element_size() : 1;
}

MatrixStack QuantOperand::stack() const {
  if (codes_per_element() == 1) return MatrixStack(tensor);
  return MatrixStack(tensor, transposed ? Packing::kSecondLastAxis : Packing::kLastAxis);
}

Tensor QuantOperand::stored_bytes() const {
  const Tensor stored = transposed ? tensor.mT() : tensor;
  if (stored.element_size() == 1) return stored.view(at::kChar).contiguous();
  const Tensor bytes = stored.contiguous().flatten().view(at::kChar);
  return bytes.view_symint(replace_last(stored, 1, {-1}));
}

std::vector<float> quant_param_scales(const Tensor& params) {
  return quant_operand::fields(params, quant_param_scale, truncated_scale);
}

std::vector<float> quant_param_offsets(const Tensor& params) {
  return quant_operand::fields(params, quant_param_offset, rounded_offset);
}

Tensor unpacked_scales(const Call& call, const Tensor& words) {
  Tensor scales = call.empty(words.sym_sizes(), at::kFloat);
  if (call.has_values()) std::ranges::copy(quant_param_scales(words), output_data<float>(scales));
  return scales;
}

GridStack::GridStack(const Tensor& scale, BlockShape block, bool transposed)
    : values_(floats_of(transposed ? scale.mT() : scale)),
      first_{nullptr, scale.size(transposed ? -2 : -1), 1,
             transposed ? BlockShape{block.columns, block.rows} : block},
      step_(scale.dim() == 2 ? 0 : scale.size(-2) * scale.size(-1)) {}

GridStack GridStack::mx(const Tensor& scale, std::int64_t axis, bool transposed) {
  const BlockShape block = axis == -1 ? BlockShape{1, kMxBlock} : BlockShape{kMxBlock, 1};
  // Transposing first leaves the scales of a transposed operand where they lie.
  if (!transposed) return {unpaired_scales(scale, scale.dim() - 1 + axis), block};
  return mx(scale.transpose(-3, -2), -3 - axis, false);
}

Grid GridStack::at(std::int64_t position) const {
  Grid grid = first_;
  if (!values_.empty()) grid.data = values_.data() + position * step_;
  return grid;
}

ScaledCodes ScaledStack::at(c10::IntArrayRef batch, std::int64_t position) const {
  const Matrix stored = bytes.at(batch, position);
  const std::int64_t columns = stored.columns * 8 / traits(operand.code).bits;
  const Grid grid = scales.at(bytes.own_position(batch, position));
  return {{stored.data, operand.code, stored.rows, columns}, grid, operand.transposed};
}

}  // namespace foothill::npu
