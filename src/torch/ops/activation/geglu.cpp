// GeGLU: one half times the GELU of the other.

#include "torch/ops/activation/glu.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::glu::geglu_ops {
namespace {

Tensor gelu(const Tensor& x, std::string_view form) {
  return invoke("npu_gelu", {x}, {{"approximate", form}})[0].toTensor();
}

struct Operands {
  const Call& call;
  const Tensor self = call.tensor("self", kFloats, 1, kMaxRank);
  const std::int64_t dim = call.axis("dim", self.dim());
  const c10::SymDimVector shape = halved_shape(call, "self", self, dim);
  const std::string_view form = call.mode("approximate", {0, 1}) == 0 ? "none" : "tanh";
  const bool gate_first = call.flag("activate_left");
  const Halves x = split(self.to(at::kFloat), dim, gate_first);
};

Results geglu(const Call& call) {
  const Operands in{call};
  const Tensor activated = gelu(in.x.gate, in.form);
  return {activated.mul(in.x.linear).to(in.self.scalar_type()).contiguous(),
          activated.to(in.self.scalar_type(), false, /*copy=*/true)};
}

Results geglu_grad(const Call& call) {
  const Operands in{call};
  const Tensor dy = call.shaped("grad_output", {in.self.scalar_type()}, {in.shape}).to(at::kFloat);
  const Tensor dx = call.empty_like(in.self);
  const Halves gradients = split(dx, in.dim, in.gate_first);
  gradients.linear.copy_(dy.mul(call.shaped("gelu", {in.self.scalar_type()}, {in.shape})));
  const Results of_gate =
      invoke("npu_gelu_backward", {dy.mul(in.x.linear), in.x.gate}, {{"approximate", in.form}});
  gradients.gate.copy_(of_gate[0].toTensor());
  return {dx};
}

Results gelu_mul(const Call& call) {
  const Tensor input = call.tensor("input", kFloats, 2, kMaxRank);
  halved_shape(call, "input", input, input.dim() - 1);
  call.require(input.sym_size(-1) <= 1024 && input.sym_numel() <= input.sym_size(-1) * 200000,
               "input must have at most 200000 rows of at most 1024 elements, but got shape ",
               input.sym_sizes());
  const std::string_view form = call.word("approximate", {"none", "tanh"});
  const auto [gate, linear] = split(input.to(at::kFloat), -1, /*gate_first=*/true);
  return {gelu(gate, form).mul_(linear).to(input.scalar_type())};
}

const Operators kOperators{
    {.schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) "
               "-> (Tensor, Tensor)",
     .run = geglu,
     .gradient = Autodiff{.statistics = {1}},
     .notes = "That it activates the second half by default is inferred from diffusers."},
    {.schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, "
               "int approximate=1, bool activate_left=False) -> Tensor",
     .run = geglu_grad},
    {.schema = "npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor", .run = gelu_mul},
};

}  // namespace
}  // namespace foothill::npu::glu::geglu_ops
