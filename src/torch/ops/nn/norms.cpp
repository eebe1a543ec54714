// Upstream's own spellings of PyTorch's layer norm, synchronised batch norm and renorm.

#include <cmath>

#include "torch/ops/core/operator.h"

namespace foothill::npu::nn_norm_ops {
namespace {

Results layer_norm(const Call& call) {
  const Tensor input = call.tensor("input", kFloats);
  const Integers sizes = call.integers("normalized_shape", 0);
  const c10::SymIntArrayRef shape = c10::fromIntArrayRefKnownNonNegative(sizes);
  const std::int64_t outer = input.dim() - std::ssize(sizes);
  call.require(!sizes.empty() && outer >= 0 && input.sym_sizes().slice(outer) == shape,
               "normalized_shape must be the last sizes of input, ", input.sym_sizes(),
               ", but got ", shape);
  const auto parameter = [&](const char* name) {
    const Tensor given = call.shaped(name, kFloats, {shape});
    return given.defined() ? given.to(at::kFloat) : given;
  };
  const Results made =
      invoke("aten::layer_norm", {input.to(at::kFloat).contiguous(), sizes, parameter("weight"),
                                  parameter("bias"), call.real("eps")});
  return {made[0].toTensor().to(input.scalar_type())};
}

Integers all_axes_but(const Tensor& tensor, std::int64_t kept) {
  Integers axes;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (axis != kept) axes.push_back(axis);
  }
  return axes;
}

Results batch_norm_reduce(const Call& call) {
  const Tensor x = call.tensor("input", kFloats).to(at::kFloat);
  call.require(x.dim() > 1, "a 0-dim or 1-dim input tensor has no channels, but got shape ",
               x.sym_sizes());
  const auto axes = all_axes_but(x, 1);
  return {x.sum(axes), x.square().sum(axes)};
}

/// `mean` and `invstd` hold each rank's results of batch_norm_reduce.
Results batch_norm_gather_stats_update(const Call& call) {
  const c10::SymInt channels = call.tensor("input", {}, 2, kMaxRank).sym_size(1);
  const Tensor counts = call.tensor("counts", {}, 1);
  const Tensor sums = call.shaped("mean", kFloats, {{counts.sym_size(0), channels}});
  const Tensor squares = call.shaped("invstd", kFloats, {sums.sym_sizes()});
  const Tensor running_mean = call.shaped("running_mean", kFloats, {{channels}});
  const Tensor running_var = call.shaped("running_var", kFloats, {{channels}});
  const double momentum = call.real("momentum");

  const Tensor total = counts.to(at::kLong).sum();
  const Tensor mean = sums.to(at::kFloat).sum(0).div(total);
  const Tensor variance = squares.to(at::kFloat).sum(0).div(total).sub(mean.square());
  const auto update = [&](const Tensor& running, const Tensor& value) {
    if (running.defined()) running.copy_(running.to(at::kFloat).lerp(value, momentum));
  };
  update(running_mean, mean);
  update(running_var, variance);
  return {mean.to(sums.dtype()), variance.add(call.real("eps")).rsqrt().to(sums.dtype())};
}

/// The gradient of `torch.renorm`, which scales each slice whose norm is over `maxnorm`.
Results renorm_backward(const Call& call) {
  const Tensor self = call.tensor("self", kFloats, 2, kMaxRank);
  const Tensor grad = call.like("grad", self).to(at::kFloat);
  const auto axes = all_axes_but(self, call.axis("dim", self.dim()));
  const double p = call.real("p");
  const double maxnorm = call.real("maxnorm");
  call.require(p > 0 && maxnorm >= 0, "p must be positive and maxnorm at least 0, but got ", p,
               " and ", maxnorm);
  const Tensor x = self.to(at::kFloat);
  const Tensor norm = x.norm(p, axes, /*keepdim=*/true);
  Tensor dnorm;
  if (std::isinf(p)) {
    const Tensor largest = x.abs().eq(norm);
    dnorm = x.sign().mul(largest).div(largest.sum(axes, /*keepdim=*/true));
  } else {
    dnorm = x.abs().div(norm).pow(p - 1).mul(x.sign()).masked_fill(x.eq(0), 0);
  }
  const Tensor inverse = norm.add(1e-7).reciprocal();
  const Tensor dot = grad.mul(x).sum(axes, /*keepdim=*/true).mul(inverse);
  const Tensor scaled = grad.sub(dnorm.mul(dot)).mul(inverse).mul(maxnorm);
  return {scaled.where(norm.gt(maxnorm), grad).to(self.scalar_type()).contiguous()};
}

const Operators kOperators{
    {.schema = "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, "
               "Tensor? bias=None, float eps=1e-05) -> Tensor",
     .run = layer_norm},
    // Upstream ignores eps too.
    {.schema = "batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)",
     .run = batch_norm_reduce,
     .ignores = "eps"},
    // The schema hides that the running statistics are written, so compilers must see inside.
    {.schema = "batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, "
               "Tensor? running_mean, Tensor? running_var, float momentum, float eps, "
               "Tensor counts) -> (Tensor, Tensor)",
     .run = batch_norm_gather_stats_update,
     .decomposed = true},
    {.schema = "npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) "
               "-> Tensor",
     .run = renorm_backward},
};

}  // namespace
}  // namespace foothill::npu::nn_norm_ops
