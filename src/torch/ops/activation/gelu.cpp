// GELU in its erf, tanh and fast forms, and its quantisation.

#include <ATen/ExpandUtils.h>

#include "kernels/rowwise/activation.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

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

Tensor activated(const Call& call, ActivationKind form, const Tensor& x) {
  Tensor y = call.empty_like(x);
  if (!call.has_values() || x.numel() == 0) return y;
  activate(form, rows_of(x.contiguous(), x.numel()), output_data(y), kernel_context());
  return y;
}

Results forward(const Call& call) {
  const ActivationKind form = form_of(call);
  return {activated(call, form, call.tensor("self", kFloats, 0, kMaxRank))};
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

Results gelu_quant(const Call& call) {
  using enum Code;
  const Tensor x = call.tensor("self", kFloats, 1, kMaxRank);
  const bool dynamic = call.word("quant_mode", {"dynamic", "static"}) == "dynamic";
  const Code code = code_argument(call, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8});
  check_round_mode(call, code);
  const Tensor scale = call.shaped("input_scale", kFloats, {{x.sym_size(-1)}, {1}});
  const Tensor offset = call.shaped("input_offset", kFloats, {{x.sym_size(-1)}, {1}});
  if (!dynamic) call.needed("input_scale");

  const Tensor y = activated(call, form_of(call), x.to(at::kFloat));
  if (scale.defined()) y.mul_(scale);
  if (!dynamic) return {encoded(call, offset.defined() ? y.add_(offset) : y, code), Tensor()};
  report_ignored(call, "input_offset", "in the dynamic mode");
  const auto [codes, scales] = encoded_by_row(call, y, code, traits(code).largest);
  return {codes, scales};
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
    {.schema = "npu_gelu_quant(Tensor self, *, Tensor? input_scale=None, "
               "Tensor? input_offset=None, str approximate='none', str quant_mode='dynamic', "
               "int? dst_type=None, str round_mode='rint') -> (Tensor, Tensor)",
     .run = gelu_quant,
     .chips = Chips::kOnly950,
     .limits = "`round_mode='hybrid'`",
     .notes = "It multiplies by `input_scale`. In the dynamic mode, `input_offset` is a hazard."},
};

}  // namespace
}  // namespace foothill::npu::gelu_ops
