// LayerNorm of a residual sum, and DeepNorm, which weights that sum.

#include <ATen/ops/native_layer_norm.h>

#include "torch/ops/core/operator.h"
#include "torch/ops/norm/operands.h"

namespace foothill::npu::norms::layer_norm_ops {
namespace {

/// The result, the mean and rstd, all in float32.
std::tuple<Tensor, Tensor, Tensor> layer_norm(const Call& call, const Tensor& sum) {
  const Tensor gamma = checked_gamma(call, sum, kFloats);
  return at::native_layer_norm_symint(sum, gamma.sym_sizes(), as_float32(gamma),
                                      as_float32(call.like("beta", gamma)), call.real("epsilon"));
}

/// The gradients of the sum, gamma and beta, all in float32.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Call& call, const Tensor& dy,
                                                       const Tensor& sum) {
  const Tensor gamma = checked_gamma(call, sum, kFloats);
  const auto statistic = [&](const char* name) {
    const Tensor values =
        call.shaped(name, {at::kFloat},
                    {statistic_shape(sum, gamma, gamma.dim()), statistic_shape(sum, gamma, 1)});
    return values.reshape({-1, 1});
  };
  const auto rows = [&](const Tensor& x) {
    return as_float32(x).view_symint({-1, gamma.sym_numel()});
  };
  const Tensor rstd = statistic("rstd");
  const Tensor normalized = rows(sum).sub(statistic("mean")).mul_(rstd);
  const Tensor gradient = rows(dy);
  return {normalize_backward(gradient.mul(rows(gamma)), normalized, rstd).view_as(sum),
          gradient.mul(normalized).sum(0).view_as(gamma), gradient.sum(0).view_as(gamma)};
}

/// The float32 sum of x1 and x2, and the dtype of the results.
std::pair<Tensor, c10::ScalarType> residual_sum(const Call& call) {
  const Tensor x1 = nonempty(call, "x1", kFloats);
  const Tensor x2 = call.shaped("x2", kFloats, {x1.sym_sizes()});
  return {as_float32(x1).add(as_float32(x2)),
          c10::promoteTypes(x1.scalar_type(), x2.scalar_type())};
}

Results add_layer_norm(const Call& call) {
  const auto [sum, dtype] = residual_sum(call);
  const auto [y, mean, rstd] = layer_norm(call, sum);
  const c10::SymDimVector shape = statistic_shape(sum, call.tensor("gamma"), 1);
  // A chip writes the sum only on request, but passes its gradient on either way.
  const Tensor written =
      call.flag("additional_output") ? sum : sum.add(std::numeric_limits<float>::quiet_NaN());
  return {y.to(dtype), mean.view_symint(shape), rstd.view_symint(shape), written.to(dtype)};
}

Results add_layer_norm_backward(const Call& call) {
  const Tensor sum = residual_sum(call).first;
  const Tensor dy = call.shaped("dy_opt", kFloats, {sum.sym_sizes()});
  const Tensor direct = call.shaped("dsum_opt", kFloats, {sum.sym_sizes()});
  const auto [dsum, dgamma, dbeta] =
      layer_norm_backward(call, dy.defined() ? dy : call.zeros(sum.sym_sizes(), at::kFloat), sum);
  if (direct.defined()) dsum.add_(direct);
  const Tensor dx = dsum.to(call.tensor("x1").scalar_type());
  return {dx, dx.clone(), dgamma, dbeta};
}

Tensor deep_sum(const Call& call, const Tensor& x) {
  return as_float32(call.like("gx", x)).add(as_float32(x), call.single("alpha"));
}

Results deep_norm(const Call& call) {
  const Tensor x = nonempty(call, "x", kFloats);
  const auto [y, mean, rstd] = layer_norm(call, deep_sum(call, x));
  return {mean, rstd, y.to(x.scalar_type())};
}

Results deep_norm_backward(const Call& call) {
  const Tensor x = nonempty(call, "x", kFloats);
  const Tensor sum = deep_sum(call, x);
  const auto [dsum, dgamma, dbeta] = layer_norm_backward(call, call.like("dy", x), sum);
  return {dsum.mul(call.real("alpha")).to(x.scalar_type()), dsum.to(x.scalar_type()), dbeta,
          dgamma};
}

const Operators kOperators{
    {.schema = "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, "
               "float epsilon=1e-05, bool additional_output=False) "
               "-> (Tensor, Tensor, Tensor, Tensor)",
     .run = add_layer_norm,
     .gradient = Autodiff{.statistics = {1, 2}},
     .notes = "It normalises the unrounded sum, which is unwritten without `additional_output` "
              "(inferred). Inputs of two dtypes give float32."},
    {.schema = "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, "
               "Tensor mean, Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = add_layer_norm_backward,
     .notes = "The gradients of both inputs have the dtype of `x1`."},
    {.schema = "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, "
               "float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
     .run = deep_norm,
     .gradient = Autodiff{.statistics = {0, 1}}},
    {.schema = "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, "
               "Tensor rstd, float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = deep_norm_backward},
};

}  // namespace
}  // namespace foothill::npu::norms::layer_norm_ops
