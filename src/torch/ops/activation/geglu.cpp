// GeGLU: one half times the GELU of the other.

#include "kernels/rowwise/activation.h"
#include "torch/ops/activation/glu.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::glu::geglu_ops {
namespace {

ActivationKind gelu_kind(bool is_tanh) {
  return is_tanh ? ActivationKind::kGeluTanh : ActivationKind::kGeluErf;
}

struct Operands {
  const Call& call;
  const Tensor self = call.tensor("self", kFloats, 1, kMaxRank).contiguous();
  const std::int64_t dim = call.axis("dim", self.dim());
  const c10::SymDimVector shape = halved_shape(call, "self", self, dim);
  const Glu form{gelu_kind(call.mode("approximate", {0, 1}) == 1), call.flag("activate_left")};
};

Results geglu(const Call& call) {
  const Operands in{call};
  const Tensor y = call.empty(in.shape, in.self.scalar_type()), activated = call.empty_like(y);
  if (!call.has_values()) return {y, activated};
  gate_rows(in.form, rows_from(in.self, in.dim), output_data(y), output_data(activated),
            kernel_context());
  return {y, activated};
}

/// Upstream's operator reads `gelu`. Autograd's computes it again, since it was rounded.
Results geglu_grad(const Call& call) {
  const Operands in{call};
  const Tensor dy = call.shaped("grad_output", {in.self.scalar_type()}, {in.shape});
  const Tensor activated = call.has("gelu") ? call.like("gelu", dy).contiguous() : Tensor();
  const Tensor dx = call.empty_like(in.self);
  if (!call.has_values()) return {dx};
  gate_rows_backward(in.form, rows_from(in.self, in.dim),
                     activated.defined() ? activated.const_data_ptr() : nullptr,
                     dy.contiguous().const_data_ptr(), output_data(dx), kernel_context());
  return {dx};
}

Results gelu_mul(const Call& call) {
  const Tensor input = call.tensor("input", kFloats, 2, kMaxRank);
  const c10::SymDimVector shape = halved_shape(call, "input", input, input.dim() - 1);
  call.require(input.sym_size(-1) <= 1024 && input.sym_numel() <= input.sym_size(-1) * 200000,
               "input must have at most 200000 rows of at most 1024 elements, but got shape ",
               input.sym_sizes());
  const Glu form{gelu_kind(call.word("approximate", {"none", "tanh"}) == "tanh")};
  const Tensor y = call.empty(shape, input.scalar_type());
  if (!call.has_values()) return {y};
  gate_rows(form, rows_of(input.contiguous(), input.size(-1)), output_data(y), nullptr,
            kernel_context());
  return {y};
}

const Operators kOperators{
    {.schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) "
               "-> (Tensor, Tensor)",
     .run = geglu,
     .gradient = Backward{"foothill::geglu_backward", "self", "grad_output=grad"},
     .tuned = true,
     .notes = "That it activates the second half by default is inferred from diffusers."},
    {.schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, "
               "int approximate=1, bool activate_left=False) -> Tensor",
     .run = geglu_grad,
     .tuned = true},
    {.schema = "foothill::geglu_backward(Tensor grad_output, Tensor self, int dim, "
               "int approximate, bool activate_left) -> Tensor",
     .run = geglu_grad,
     .tuned = true,
     .name = "npu_geglu"},
    {.schema = "npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor",
     .run = gelu_mul,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::glu::geglu_ops
