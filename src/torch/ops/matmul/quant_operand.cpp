#include "torch/ops/matmul/quant_operand.h"

#include <string>

#include "torch/ops/core/call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu {
namespace quant_operand {
namespace {

Code checked_operand_code(const Call& check, const char* argument, const at::Tensor& tensor,
                          std::optional<std::int64_t> dtype) {
  using enum Code;
  const c10::ScalarType carrier = tensor.scalar_type();
  const std::string dtype_argument = c10::str(argument, "_dtype");
  if (!dtype) {
    if (carrier == at::kInt) return kInt4;
    check.require(carrier != at::kByte, argument, " is uint8, so ", dtype_argument,
                  " must say what it holds, but got None");
    check.check_tensor(argument, tensor,
                       {at::kChar, at::kInt, at::kFloat8_e4m3fn, at::kFloat8_e5m2,
                        at::kFloat4_e2m1fn_x2, at::kFloat});
    const Code code = carrier == at::kFloat ? kE2M1 : *element_type(carrier).code;
    if (code != kInt8) {
      check.require_chip(Chips::kOnly950,
                         c10::str(argument, " of ", dtype_name(carrier),
                                  carrier == at::kFloat ? ", which holds packed float4," : ""));
    }
    return code;
  }
  const auto type = element_type(*dtype);
  check.require<c10::NotImplementedError>(
      !type || type->code != kInt4, dtype_argument,
      " int4 is not implemented: pack int4 values into an int32 tensor");
  const Code code =
      checked_code(check, dtype_argument.c_str(), *dtype, {kInt8, kE4M3, kE5M2, kHiFloat8, kE2M1});
  if (code == kInt8) check.check_tensor(argument, tensor, {at::kChar});
  check.require(tensor.element_size() == 1 || (carrier == at::kFloat && code == kE2M1), "When ",
                dtype_argument, " is not None, ", argument, " must be a 1 byte tensor, but got ",
                dtype_name(carrier));
  return code;
}

at::Tensor stored_bytes(const QuantOperand& operand) {
  const at::Tensor stored = operand.transposed ? operand.tensor.mT() : operand.tensor;
  if (stored.element_size() == 1) return stored.view(at::kChar).contiguous();
  c10::DimVector shape(stored.sizes());
  shape.back() *= stored.element_size();
  return stored.contiguous().flatten().view(at::kChar).view(shape);
}

}  // namespace
}  // namespace quant_operand

bool is_transposed(const at::Tensor& tensor) {
  c10::SymInt stride = tensor.sym_size(-2);
  if (tensor.sym_stride(-2) != 1 || tensor.sym_stride(-1) != stride) return false;
  stride *= tensor.sym_size(-1);
  if (stride == 1) return false;
  for (std::int64_t dim = tensor.dim() - 3; dim >= 0; --dim) {
    if (tensor.sym_stride(dim) != stride) return false;
    stride *= tensor.sym_size(dim);
  }
  return true;
}

QuantOperand checked_operand(const Call& check, const char* argument, const at::Tensor& tensor,
                             std::optional<std::int64_t> dtype) {
  check.check_tensor(argument, tensor);
  check.check_rank(argument, tensor, 2, 6);
  check.check_not_empty(argument, tensor);
  const Code code = quant_operand::checked_operand_code(check, argument, tensor, dtype);
  QuantOperand operand{tensor, code, is_transposed(tensor), tensor.sym_size(-2),
                       tensor.sym_size(-1)};
  const c10::SymInt& stored_width = operand.transposed ? operand.rows : operand.columns;
  check.require(!is_integer(code) || stored_width <= kMaxLastDimension, "the last dimension of ",
                argument, " must be at most ", kMaxLastDimension,
                operand.transposed ? " before it is transposed" : "", ", but got shape ",
                tensor.sym_sizes());
  if (operand.is_packed()) {
    (operand.transposed ? operand.rows : operand.columns) *= 2 * tensor.element_size();
  }
  return operand;
}

MatrixStack QuantOperand::stack() const {
  if (!is_packed()) return MatrixStack(tensor);
  return MatrixStack(tensor, transposed ? Packing::kSecondLastAxis : Packing::kLastAxis);
}

GridStack::GridStack(const at::Tensor& scale, BlockShape block, bool transposed)
    : values_(floats_of(transposed ? scale.mT() : scale)),
      first_{nullptr, scale.size(transposed ? -2 : -1), 1,
             transposed ? BlockShape{block.columns, block.rows} : block},
      step_(scale.dim() == 2 ? 0 : scale.size(-2) * scale.size(-1)) {}

GridStack GridStack::mx(const at::Tensor& scale, std::int64_t axis, bool transposed) {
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

ScaledStack::ScaledStack(const QuantOperand& operand, GridStack scales)
    : bytes_(quant_operand::stored_bytes(operand)),
      scales_(std::move(scales)),
      code_(operand.code),
      transposed_(operand.transposed) {}

ScaledCodes ScaledStack::at(c10::IntArrayRef batch, std::int64_t position) const {
  const Matrix stored = bytes_.at(batch, position);
  return {{stored.data, code_, stored.rows, stored.columns * 8 / traits(code_).bits},
          scales_.at(bytes_.own_position(batch, position)),
          transposed_};
}

}  // namespace foothill::npu
