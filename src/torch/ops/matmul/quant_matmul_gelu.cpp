// An A8W8 or A4W4 matmul whose epilogue applies GELU.

#include "torch/device/memory/format.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/quant_operand.h"

namespace foothill::npu::quant_matmul_gelu_ops {
namespace {

Activation read_activation(const Call& call) {
  const std::string_view form = call.given("approximate") ? call.text("approximate") : "gelu_erf";
  call.require(form == "gelu_erf" || form == "gelu_tanh",
               "approximate must be 'gelu_tanh' or 'gelu_erf', but got: ", form);
  return form == "gelu_erf" ? Activation::kGeluErf : Activation::kGeluTanh;
}

Tensor read_operand(const Call& call, const char* name) {
  Tensor tensor = nonempty(call, name, {}, 2, 6);
  check_last_dimension(call, name, tensor, is_transposed(tensor));
  if (tensor.scalar_type() != at::kQUInt4x2) return tensor;
  // PyTorch cannot copy these into a layout that the kernels read.
  const auto is_dense = [&](int dim) {
    return tensor.sym_stride(dim) == 1 || tensor.sym_size(dim) == 1;
  };
  bool usable = (is_dense(-1) || is_dense(-2)) && tensor.sym_storage_offset() % 2 == 0;
  for (int dim = 0; dim < tensor.dim() - 2; ++dim) usable &= tensor.sym_stride(dim) % 2 == 0;
  call.require(usable, "each matrix of a quint4x2 ", name,
               " must have a stride of 1 and start at a whole byte, but got offset ",
               tensor.sym_storage_offset(), " and strides ", tensor.sym_strides());
  return tensor;
}

/// Checks that the weight has the depth of x1, which tells how it is packed.
QuantOperand checked_weight(const Call& call, const QuantOperand& x1, const Tensor& x2) {
  const Format format = format_of(x2);
  call.require(is_base(format) || format == Format::kFractalNz || format == Format::kFractalNzC04,
               "x2 should be in the original format or nz format, but it is ",
               static_cast<int>(format));
  call.require(is_base(format) || x1.code == Code::kInt8,
               "an int4 x2 must be in the ND format, but it is ", static_cast<int>(format));
  if (x2.sym_size(-2) == x1.columns) return {x2, x1.code, /*transposed=*/false};
  call.require(x2.scalar_type() == at::kInt, "x1 and x2 must have the same k, but got shapes ",
               x1.tensor.sym_sizes(), " and ", x2.sym_sizes());
  call.require(
      x2.sym_size(-2) * 8 == x1.columns && (x2.sym_stride(-2) == 1 || x2.sym_size(-2) == 1),
      "x1 and x2 must have the same k: beside a packed x1 (m, k/8), x2 is (k, n/8) or ",
      "the transposed view of (n, k/8), but got shapes ", x1.tensor.sym_sizes(), " and ",
      x2.sym_sizes(), ", the second with strides ", x2.sym_strides());
  return {x2, x1.code, /*transposed=*/true};
}

Tensor read_bias(const Call& call, Code code, c10::SymIntArrayRef shape) {
  const c10::SymInt& n = shape.back();
  if (code == Code::kInt4) return call.shaped("bias", {at::kInt}, {{n}});
  const c10::SymInt batch = c10::multiply_integers(shape.slice(0, shape.size() - 2));
  return call.shaped("bias", {at::kInt, at::kFloat, at::kHalf, at::kBFloat16},
                     shape.size() == 2 ? Shapes{{n}} : Shapes{{n}, {batch, 1, n}});
}

Results quant_matmul_gelu(const Call& call) {
  const Tensor left = read_operand(call, "x1"), right = read_operand(call, "x2");
  const c10::ScalarType type = left.scalar_type();
  call.require(right.scalar_type() == type &&
                   (type == at::kChar || type == at::kInt || type == at::kQUInt4x2),
               "Only A4W4 (int4/int32) or A8W8 (int8) quantization is supported, but got ",
               "x1.dtype=", dtype_name(type), ", x2.dtype=", dtype_name(right.scalar_type()));
  const Activation activation = read_activation(call);
  const QuantOperand x1{left, type == at::kChar ? Code::kInt8 : Code::kInt4, /*transposed=*/false};
  const QuantOperand x2 = checked_weight(call, x1, right);
  const c10::SymInt &k = x1.columns, &n = x2.columns;
  const c10::SymDimVector shape = product_shape(call, left, right, x1.rows, n);
  call.require(type == at::kChar || (k % 2 == 0 && n % 8 == 0 && k <= kMaxIntegerDepth),
               "an int4 product needs an even k of at most ", kMaxIntegerDepth,
               " and an n that is a multiple of 8, but got k = ", k, " and n = ", n);
  const Tensor x1_scale = call.shaped("x1_scale", {at::kFloat}, {{x1.rows}});
  const Tensor x2_scale = call.shaped("x2_scale", {at::kFloat, at::kBFloat16}, {{n}, {1}});
  const Tensor bias = read_bias(call, x1.code, shape);

  const bool bfloat16 = x2_scale.scalar_type() == at::kBFloat16 ||
                        (bias.defined() && bias.scalar_type() == at::kBFloat16);
  const Tensor out = call.empty(shape, bfloat16 ? at::kBFloat16 : at::kHalf);
  if (!call.has_values()) return {out};
  const Epilogue epilogue{.column_scale = vector_of(x2_scale),
                          .row_scale = vector_of(x1_scale),
                          .activation = activation};
  multiply_stacks(x1.stack(), x2.stack(), out, epilogue, bias);
  return {out};
}

const Operators kOperators{
    {.schema = "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, "
               "Tensor? bias=None, str? approximate='gelu_erf') -> Tensor",
     .run = quant_matmul_gelu,
     .tuned = true,
     .notes = "The scales keep their full precision, and NaN or infinity in them propagates. The "
              "result is bfloat16 if `x2_scale` or `bias` is, and otherwise float16. A quint4x2 "
              "operand is read as signed nibbles from the start of its storage, the low half of "
              "each byte first (inferred)."},
};

}  // namespace
}  // namespace foothill::npu::quant_matmul_gelu_ops
