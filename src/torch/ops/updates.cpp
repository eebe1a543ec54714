// Operators that update a tensor: scattering into it, and AdamW's step.

#include <ATen/core/List.h>
#include <torch/library.h>

#include <tuple>

#include "torch/ops/composed.h"
#include "torch/ops/integers.h"

namespace foothill::npu::updates {
namespace {

using at::Scalar;
using at::Tensor;

/// Writes the call's updates into `target`, which has the shape of `self`.
void scatter_nd(const Call& call, const Tensor& target) {
  const Tensor self =
      call.tensor("self", {at::kFloat, at::kHalf, at::kBFloat16, at::kBool, at::kLong, at::kChar});
  const Tensor indices = call.tensor("indices", kIndices);
  call.rank("self", 1, 8);
  call.rank("indices", 2, 8);
  const std::int64_t axes = indices.sym_size(-1).guard_int(__FILE__, __LINE__);
  TORCH_CHECK(axes >= 1 && axes <= self.dim(), call.op(), ": the last dimension of indices must ",
              "be from 1 to the rank of self, ", self.dim(), ", but got ", axes);
  c10::SymDimVector shape(indices.sym_sizes().slice(0, indices.dim() - 1));
  shape.append(self.sym_sizes().begin() + axes, self.sym_sizes().end());
  const Tensor updates = call.shaped("updates", {}, {shape});
  call.checks().tensor("updates, like self,", updates, {self.scalar_type()});
  if (!call.has_values()) return;

  c10::List<std::optional<Tensor>> by_axis;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const Tensor along = indices.select(-1, axis);
    check_range(call.op(), c10::str("indices[..., ", axis, "]").c_str(), integers_of(along), 0,
                self.size(axis) - 1);
    by_axis.push_back(along.to(at::kLong));
  }
  target.index_put_(by_axis, updates);
}

Results scatter_nd_update(const Call& call) {
  const Tensor out = call.tensor("self").clone(at::MemoryFormat::Contiguous);
  scatter_nd(call, out);
  return {out};
}

Results scatter_nd_update_in_place(const Call& call) {
  scatter_nd(call, call.tensor("self"));
  return {};
}

const ComposedOperators kScatters{
    {.schema = "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
     .run = scatter_nd_update},
    {.schema =
         "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
     .run = scatter_nd_update_in_place},
};

constexpr const char* kAdamW = "npu_apply_adam_w";

std::tuple<Tensor, Tensor, Tensor> apply_adam_w_out(
    const Scalar& beta1_power, const Scalar& beta2_power, const Scalar& lr,
    const Scalar& weight_decay, const Scalar& beta1, const Scalar& beta2, const Scalar& epsilon,
    const Tensor& grad, const std::optional<Tensor>& max_grad_norm, std::optional<bool> amsgrad,
    std::optional<bool> maximize, at::TensorList out) {
  const Checks check(kAdamW, "grad", grad);
  TORCH_CHECK(out.size() == 3, kAdamW, ": out must be (var, m, v), but got ", out.size(),
              " tensors");
  const Tensor& var = out[0];
  const Tensor& m = out[1];
  const Tensor& v = out[2];
  if (amsgrad.value_or(false)) {
    TORCH_CHECK(or_undefined(max_grad_norm).defined(), kAdamW,
                ": if amsgrad is true, max_grad_norm input must be entered");
    TORCH_CHECK_NOT_IMPLEMENTED(false, kAdamW, ": amsgrad is not implemented");
  }
  check.tensor("grad", grad, {at::kFloat, at::kHalf, at::kBFloat16});
  for (const auto& [argument, tensor] : {std::pair{"var", &var}, {"m", &m}, {"v", &v}}) {
    TORCH_CHECK(tensor->defined(), kAdamW, ": ", argument, " must be a tensor, but got None");
    check.tensor(argument, *tensor, {grad.scalar_type()});
    check.shape(argument, *tensor, {grad.sym_sizes()});
  }

  // The powers are those of the step before. Float32 tensors are updated where they are.
  const at::NoGradGuard untracked;
  const double b1 = beta1.toDouble();
  const double b2 = beta2.toDouble();
  const Tensor g = grad.to(at::kFloat);
  const Tensor mean = m.to(at::kFloat).mul_(b1).add_(g, maximize.value_or(false) ? b1 - 1 : 1 - b1);
  const Tensor square = v.to(at::kFloat).mul_(b2).addcmul_(g, g, 1 - b2);
  const Tensor spread = square.div(1 - beta2_power.toDouble() * b2).sqrt_().add_(epsilon);
  const Tensor value = var.to(at::kFloat).mul_(1 - lr.toDouble() * weight_decay.toDouble());
  value.addcdiv_(mean, spread, -lr.toDouble() / (1 - beta1_power.toDouble() * b1));
  if (grad.scalar_type() != at::kFloat) {
    var.copy_(value);
    m.copy_(mean);
    v.copy_(square);
  }
  return {var, m, v};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  // Upstream also has a form without `out`, which only raises.
  m.def(
      "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, "
      "Scalar weight_decay, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, "
      "Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor(a!)[] out) -> "
      "(Tensor(a!), Tensor(a!), Tensor(a!))",
      TORCH_FN(apply_adam_w_out));
}

}  // namespace foothill::npu::updates
