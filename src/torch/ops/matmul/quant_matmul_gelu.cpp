#include <torch/library.h>

#include <string_view>

#include "torch/device/memory/format.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/matmul/matrix_stack.h"
#include "torch/ops/matmul/quant_operand.h"

namespace foothill::npu::quant_matmul_gelu_ops {
namespace {

constexpr const char* kOp = "npu_quant_matmul_gelu";

Activation checked_activation(std::optional<std::string_view> approximate) {
  const std::string_view form = approximate.value_or("gelu_erf");
  TORCH_CHECK(form == "gelu_erf" || form == "gelu_tanh", kOp,
              ": approximate must be 'gelu_tanh' or 'gelu_erf', but got: ", form);
  return form == "gelu_erf" ? Activation::kGeluErf : Activation::kGeluTanh;
}

void check_weight_format(const at::Tensor& x2) {
  const Format format = format_of(x2);
  TORCH_CHECK(is_base(format) || format == Format::kFractalNz || format == Format::kFractalNzC04,
              kOp, ": x2 should be in the original format or nz format, but it is ",
              static_cast<int>(format));
  TORCH_CHECK(is_base(format) || x2.scalar_type() == at::kChar, kOp,
              ": an int4 x2 must be in the ND format, but it is ", static_cast<int>(format));
}

/// Checks that the operands have one depth, and says how x2 holds its values.
Packing checked_weight_packing(const at::Tensor& x1, const at::Tensor& x2) {
  const c10::SymInt depth = x1.sym_size(-1);
  if (x1.scalar_type() != at::kInt) {
    TORCH_CHECK(x2.sym_size(-2) == depth, kOp, ": x1 and x2 must have the same k, but got shapes ",
                x1.sym_sizes(), " and ", x2.sym_sizes());
    return Packing::kNone;
  }
  if (x2.sym_size(-2) == depth * 8) return Packing::kLastAxis;
  const bool transposed = x2.sym_stride(-2) == 1 || x2.sym_size(-2) == 1;
  TORCH_CHECK(x2.sym_size(-2) == depth && transposed, kOp,
              ": x1 and x2 must have the same k: beside a packed x1 (m, k/8), x2 is (k, n/8) or ",
              "the transposed view of (n, k/8), but got shapes ", x1.sym_sizes(), " and ",
              x2.sym_sizes(), ", the second with strides ", x2.sym_strides());
  return Packing::kSecondLastAxis;
}

void check_operand(const Call& check, const char* argument, const at::Tensor& tensor) {
  check.check_tensor(argument, tensor);
  check.check_rank(argument, tensor, 2, 6);
  check.check_not_empty(argument, tensor);
  const bool transposed = is_transposed(tensor);
  TORCH_CHECK(tensor.sym_size(transposed ? -2 : -1) <= kMaxLastDimension, kOp,
              ": the last dimension of ", argument, " must be at most ", kMaxLastDimension,
              transposed ? " before it is transposed" : "", ", but got shape ", tensor.sym_sizes());
}

void check_bias(const Call& check, const at::Tensor& bias, bool int8, c10::SymIntArrayRef shape) {
  const c10::SymInt& n = shape.back();
  if (!int8) {
    check.check_tensor("the bias of an int4 product", bias, {at::kInt});
    check.check_shape("the bias of an int4 product", bias, {{n}});
    return;
  }
  check.check_tensor("bias", bias, {at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
  if (shape.size() == 2) return check.check_shape("bias", bias, {{n}});
  c10::SymInt batch = 1;
  for (const c10::SymInt& size : shape.slice(0, shape.size() - 2)) batch *= size;
  check.check_shape("bias", bias, {{n}, {batch, 1, n}});
}

at::Tensor quant_matmul_gelu(const at::Tensor& x1, const at::Tensor& x2, const at::Tensor& x1_scale,
                             const at::Tensor& x2_scale,
                             const std::optional<at::Tensor>& maybe_bias,
                             std::optional<std::string_view> approximate) {
  const Call check(kOp, "x1", x1);
  TORCH_CHECK(x2.defined() && x1_scale.defined() && x2_scale.defined(), kOp,
              ": x2, x1_scale and x2_scale must be tensors, but got None");
  const c10::ScalarType type = x1.scalar_type();
  TORCH_CHECK(
      x2.scalar_type() == type && (type == at::kChar || type == at::kInt || type == at::kQUInt4x2),
      kOp, ": Only A4W4 (int4/int32) or A8W8 (int8) quantization is supported, but got ",
      "x1.dtype=", dtype_name(type), ", x2.dtype=", dtype_name(x2.scalar_type()));
  const Activation activation = checked_activation(approximate);
  check_operand(check, "x1", x1);
  check_operand(check, "x2", x2);
  check_weight_format(x2);

  const Packing packing = checked_weight_packing(x1, x2);
  const c10::SymInt m = x1.sym_size(-2);
  const c10::SymInt k = x1.sym_size(-1) * (type == at::kInt ? 8 : 1);
  const c10::SymInt n = x2.sym_size(-1) * (packing == Packing::kLastAxis ? 8 : 1);
  const c10::SymDimVector shape = product_shape(check, x1, x2, m, n);
  TORCH_CHECK(type == at::kChar || (k % 2 == 0 && n % 8 == 0 && k <= kMaxIntegerDepth), kOp,
              ": an int4 product needs an even k of at most ", kMaxIntegerDepth,
              " and an n that is a multiple of 8, but got k = ", k, " and n = ", n);
  check.check_tensor("x1_scale", x1_scale, {at::kFloat});
  check.check_shape("x1_scale", x1_scale, {{m}});
  check.check_tensor("x2_scale", x2_scale, {at::kFloat, at::kBFloat16});
  check.check_shape("x2_scale", x2_scale, {{n}, {1}});
  const at::Tensor& bias = or_undefined(maybe_bias);
  check_bias(check, bias, type == at::kChar, shape);

  const bool bfloat16 = x2_scale.scalar_type() == at::kBFloat16 ||
                        (bias.defined() && bias.scalar_type() == at::kBFloat16);
  at::Tensor out = new_output(shape, bfloat16 ? at::kBFloat16 : at::kHalf, x1);
  if (x1.is_meta()) return out;

  BatchEpilogue epilogue{{.column_scale = vector_of(x2_scale),
                          .row_scale = vector_of(x1_scale),
                          .activation = activation}};
  set_bias(epilogue, bias);
  multiply_stacks(MatrixStack(x1, type == at::kInt ? Packing::kLastAxis : Packing::kNone),
                  MatrixStack(x2, packing), out, epilogue);
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_quant_matmul_gelu"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, "
      "Tensor? bias=None, str? approximate='gelu_erf') -> Tensor",
      on_any_device(TORCH_FN(quant_matmul_gelu)));
}

}  // namespace foothill::npu::quant_matmul_gelu_ops
