// GELU in its erf, tanh and fast forms.

#include <ATen/ExpandUtils.h>

#include "kernels/rowwise/activation.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::gelu_ops {
namespace {

/// The operators without `approximate` are the fast form.
ActivationKind form_of(const Call& call) {
  if (!call.has("approximate")) return ActivationKind::kFastGelu;
  const std::string_view form = call.text("approximate");
  call.require(form == "none" || form == "tanh",
               "approximate argument must be either none or tanh, but got '", form, "'");
  return form == "none" ? ActivationKind::kGeluErf : ActivationKind::kGeluTanh;
}

Results forward(const Call& call) {
  const ActivationKind form = form_of(call);
  const Tensor x = call.tensor("self", kFloats, 0, kMaxRank);
  const Tensor y = call.empty_like(x);
  if (!call.has_values() || x.numel() == 0) return {y};
  activate(form, rows_of(x.contiguous(), x.numel()), output_data(y), kernel_context());
  return {y};
}

Results backward(const Call& call) {
  const ActivationKind form = form_of(call);
  const Tensor x = call.tensor("self", kFloats, 0, kMaxRank);
  const Tensor dy =
      call.has("grad") ? call.like("grad", x) : call.tensor("grad_output", kFloats, 0, kMaxRank);
  const Tensor dx = call.empty(at::infer_size_symdimvector(dy.sym_sizes(), x.sym_sizes()),
                               c10::promoteTypes(dy.scalar_type(), x.scalar_type()));
  if (!call.has_values() || dx.numel() == 0) return {dx};
  const auto like_dx = [&](const Tensor& t) {
    return t.to(dx.scalar_type()).expand_as(dx).contiguous();
  };
  activate_backward(form, rows_of(like_dx(x), dx.numel()), like_dx(dy).const_data_ptr(),
                    output_data(dx), kernel_context());
  return {dx};
}

const Operators kOperators{
    {.schema = "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
     .run = forward,
     .gradient = Backward{"npu_gelu_backward", "self", "grad_output=grad"},
     .tuned = true},
    {.schema =
         "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
     .run = backward,
     .tuned = true},
    {.schema = "npu_fast_gelu(Tensor self) -> Tensor",
     .run = forward,
     .gradient = Backward{"npu_fast_gelu_backward", "self", "grad=grad"},
     .tuned = true},
    {.schema = "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
     .run = backward,
     .tuned = true},
    {.schema = "fast_gelu(Tensor self) -> Tensor",
     .run = [](const Call& call) { return invoke("npu_fast_gelu", {call["self"]}); },
     .gradient = Autodiff{},
     .tuned = true,
     .decomposed = true},
};

}  // namespace
}  // namespace foothill::npu::gelu_ops
