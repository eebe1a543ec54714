// A product and its bias, and then the step that fused_op_type names.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/matmul_arguments.h"

namespace foothill::npu::fused_matmul_ops {
namespace {

Results fused_matmul(const Call& call) {
  const std::string_view step =
      call.word("fused_op_type", {"", "add", "mul", "gelu_erf", "gelu_tanh", "16cast32"});
  const Tensor x1 = call.tensor("x1", step == "16cast32" ? kHalves : kFloats, 2, 6);
  const Tensor x2 = call.tensor("x2", {x1.scalar_type()}, 2, 6);
  call.require(x1.sym_size(-1) == x2.sym_size(-2),
               "The k of x1 and x2 should be equal, but got shapes ", x1.sym_sizes(), " and ",
               x2.sym_sizes());
  const c10::SymInt n = x2.sym_size(-1);
  const c10::SymDimVector shape = product_shape(call, x1, x2, x1.sym_size(-2), n);
  const Tensor bias = call.shaped("bias", kFloats, {{n}, {1, n}});
  const bool binary = step == "add" || step == "mul";
  call.require(binary == call.given("x3"), "x3 must be ", binary ? "a tensor" : "None",
               " when fused_op_type is '", step, "'");
  const Tensor x3 = call.shaped("x3", {x1.scalar_type()}, {shape, {x1.sym_size(-2), n}});

  const c10::ScalarType dtype = step == "16cast32" ? at::kFloat : x1.scalar_type();
  const c10::ScalarType working = bias.defined() ? at::kFloat : dtype;
  Tensor y = x1.to(working).matmul(x2.to(working)).contiguous();
  if (bias.defined()) y = y.add_(bias).to(dtype);
  if (binary) return {step == "add" ? y.add_(x3) : y.mul_(x3)};
  if (!step.starts_with("gelu")) return {y};
  return invoke("npu_gelu", {y}, {{"approximate", step == "gelu_erf" ? "none" : "tanh"}});
}

const Operators kOperators{
    {.schema = "npu_fused_matmul(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? x3=None, "
               "str fused_op_type='') -> Tensor",
     .run = fused_matmul,
     .chips = Chips::kOnly950,
     .notes = "`fused_op_type` is `'add'` or `'mul'` with `x3`, `'gelu_erf'`, `'gelu_tanh'`, or "
              "`'16cast32'` for a float32 result. The product is rounded before that step, as in "
              "upstream's tests."},
};

}  // namespace
}  // namespace foothill::npu::fused_matmul_ops
