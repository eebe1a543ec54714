// Layer, group and RMS norms, fused with what comes before or after them.

#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_layer_norm.h>

#include <limits>

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/composed_quant.h"

namespace foothill::npu::fused_norms {
namespace {

using enum Code;

Tensor wide(const Tensor& tensor) {
  return tensor.defined() ? tensor.to(at::kFloat).contiguous() : tensor;
}

Tensor checked_input(const Call& call, const char* name, std::int64_t least_rank = 1) {
  Tensor x = call.tensor(name, kFloats);
  call.tensor(name, {}, least_rank, 8);
  call.check_not_empty(name, x);
  return x;
}

Tensor like(const Call& call, const char* name, const Tensor& other) {
  return call.shaped(name, {other.scalar_type()}, {other.sym_sizes()});
}

/// Its shape says which of the last dimensions of `x` are normalised.
Tensor checked_gamma(const Call& call, const Tensor& x, Dtypes dtypes) {
  call.tensor("gamma", {}, 1, x.dim());
  return call.shaped("gamma", dtypes, {x.sym_sizes().slice(x.dim() - call.tensor("gamma").dim())});
}

/// The dimensions of `x` that are not normalised, and then `ones` of size 1.
c10::SymDimVector statistic_shape(const Tensor& x, const Tensor& gamma, std::int64_t ones) {
  c10::SymDimVector shape(x.sym_sizes().slice(0, x.dim() - gamma.dim()));
  shape.append(ones, 1);
  return shape;
}

/// The gradient of rows, from that of the same rows once normalised.
Tensor through_norm(const Tensor& gradient, const Tensor& normalized, const Tensor& rstd) {
  return gradient.sub(gradient.mean(-1, true))
      .sub_(normalized.mul(gradient.mul(normalized).mean(-1, true)))
      .mul_(rstd);
}

struct LayerGradients {
  Tensor sum;
  Tensor gamma;
  Tensor beta;
};

/// All in float32. It reads the call's mean and rstd.
LayerGradients layer_gradients(const Call& call, const Tensor& dy, const Tensor& sum,
                               const Tensor& gamma) {
  const auto statistic = [&](const char* name) {
    const Tensor values =
        call.shaped(name, {at::kFloat},
                    {statistic_shape(sum, gamma, gamma.dim()), statistic_shape(sum, gamma, 1)});
    return values.reshape({-1, 1});
  };
  const auto rows = [&](const Tensor& x) { return wide(x).view_symint({-1, gamma.sym_numel()}); };
  const Tensor rstd = statistic("rstd");
  const Tensor normalized = rows(sum).sub(statistic("mean")).mul_(rstd);
  const Tensor gradient = rows(dy);
  return {through_norm(gradient.mul(rows(gamma)), normalized, rstd).view_as(sum),
          gradient.mul(normalized).sum(0).view_as(gamma), gradient.sum(0).view_as(gamma)};
}

/// The result, the mean and rstd, all in float32. It reads the call's beta and epsilon.
std::tuple<Tensor, Tensor, Tensor> layer_norm(const Call& call, const Tensor& sum,
                                              const Tensor& gamma) {
  return at::native_layer_norm_symint(sum, gamma.sym_sizes(), wide(gamma),
                                      wide(like(call, "beta", gamma)), call.real("epsilon"));
}

/// The float32 sum of x1 and x2, and the dtype of the results.
std::pair<Tensor, c10::ScalarType> residual_sum(const Call& call) {
  const Tensor x1 = checked_input(call, "x1");
  const Tensor x2 = call.shaped("x2", kFloats, {x1.sym_sizes()});
  return {wide(x1).add(wide(x2)), c10::promoteTypes(x1.scalar_type(), x2.scalar_type())};
}

Results add_layer_norm(const Call& call) {
  const auto [sum, dtype] = residual_sum(call);
  const Tensor gamma = checked_gamma(call, sum, kFloats);
  const auto [y, mean, rstd] = layer_norm(call, sum, gamma);
  const c10::SymDimVector shape = statistic_shape(sum, gamma, 1);
  // A chip writes the sum only on request, but passes its gradient on either way.
  const Tensor written =
      call.flag("additional_output") ? sum : sum.add(std::numeric_limits<float>::quiet_NaN());
  return {y.to(dtype), mean.view_symint(shape), rstd.view_symint(shape), written.to(dtype)};
}

Results add_layer_norm_backward(const Call& call) {
  const auto [sum, dtype] = residual_sum(call);
  const Tensor dy = call.shaped("dy_opt", kFloats, {sum.sym_sizes()});
  const Tensor dsum = call.shaped("dsum_opt", kFloats, {sum.sym_sizes()});
  const LayerGradients of =
      layer_gradients(call, dy.defined() ? dy : call.zeros(sum.sym_sizes(), at::kFloat), sum,
                      checked_gamma(call, sum, kFloats));
  if (dsum.defined()) of.sum.add_(dsum);
  const Tensor dx = of.sum.to(call.tensor("x1").scalar_type());
  return {dx, dx.clone(), of.gamma, of.beta};
}

Tensor deep_sum(const Call& call) {
  const Tensor x = checked_input(call, "x");
  return wide(like(call, "gx", x)).add(wide(x), call.real("alpha"));
}

Results deep_norm(const Call& call) {
  const Tensor sum = deep_sum(call);
  const auto [y, mean, rstd] = layer_norm(call, sum, checked_gamma(call, sum, kFloats));
  return {mean, rstd, y.to(call.tensor("x").scalar_type())};
}

Results deep_norm_backward(const Call& call) {
  const Tensor sum = deep_sum(call);
  const Tensor dy = like(call, "dy", call.tensor("x"));
  const LayerGradients of = layer_gradients(call, dy, sum, checked_gamma(call, sum, kFloats));
  return {of.sum.mul(call.real("alpha")).to(dy.scalar_type()), of.sum.to(dy.scalar_type()), of.beta,
          of.gamma};
}

/// The arguments that the group norms share.
struct Channels {
  Channels(const Call& call, const char* groups_name, bool allow_float32)
      : input(checked_input(call, "input", 2)), groups(call.integer(groups_name, 1)) {
    call.require(input.sym_size(1) % groups == 0, groups_name, " must divide the ",
                 "channels of input, but got ", groups, " for shape ", input.sym_sizes());
    for (const auto& [name, tensor] : {std::pair{"weight", &weight}, {"bias", &bias}}) {
      *tensor = call.shaped(name, {}, {{input.sym_size(1)}});
      if (!allow_float32 || (tensor->defined() && tensor->scalar_type() != at::kFloat)) {
        call.tensor(name, {input.scalar_type()});
      }
    }
    if (weight.defined()) like(call, "bias", weight);
  }

  /// The result, the mean and rstd, all in float32.
  std::tuple<Tensor, Tensor, Tensor> normalized(double epsilon) const {
    const c10::SymInt batch = input.sym_size(0);
    const c10::SymInt channels = input.sym_size(1);
    return at::native_group_norm_symint(wide(input), wide(weight), wide(bias), batch, channels,
                                        input.sym_numel() / (batch * channels), groups, epsilon);
  }

  void check_differentiable(const Call& call) const {
    call.require(input.sym_size(1) / groups <= 4000, "a gradient needs at most 4000 ",
                 "channels in a group, but got ", groups, " groups for shape ", input.sym_sizes());
  }

  Tensor input;
  std::int64_t groups;
  Tensor weight;
  Tensor bias;
};

Results group_norm_silu(const Call& call) {
  const Channels x(call, "group", /*allow_float32=*/true);
  TORCH_CHECK(call.real("eps") > 0, call.op(), ": eps must be above 0, but got ", call.real("eps"));
  const auto [y, mean, rstd] = x.normalized(call.real("eps"));
  const bool on_950 = is_chip(Generation::k950);
  const c10::ScalarType dtype = (on_950 && x.weight.defined() ? x.weight : x.input).scalar_type();
  return {y.mul_(y.sigmoid()).to(x.input.scalar_type()), mean.to(dtype), rstd.to(dtype)};
}

double swish_scale(const Call& call) {
  return call.given("swish_scale") ? call.real("swish_scale") : 1;
}

Results group_norm_swish(const Call& call) {
  const Channels x(call, "num_groups", /*allow_float32=*/false);
  const auto [y, mean, rstd] = x.normalized(call.given("eps") ? call.real("eps") : 1e-5);
  if (y.requires_grad()) x.check_differentiable(call);
  const c10::ScalarType dtype = x.input.scalar_type();
  return {y.mul(y.mul(swish_scale(call)).sigmoid()).to(dtype), mean.to(dtype), rstd.to(dtype)};
}

Results group_norm_swish_grad(const Call& call) {
  const Channels x(call, "num_groups", /*allow_float32=*/false);
  x.check_differentiable(call);
  const c10::SymInt batch = x.input.sym_size(0);
  const c10::ScalarType dtype = x.input.scalar_type();
  const auto by_group = [&](const Tensor& t) { return wide(t).view_symint({batch, x.groups, -1}); };
  const auto by_channel = [&](const Tensor& t) {
    return wide(t).view_symint({batch, x.input.sym_size(1), -1});
  };
  const Tensor mean = by_group(call.shaped("mean", {dtype}, {{batch, x.groups}}));
  const Tensor rstd = by_group(call.shaped("rstd", {dtype}, {{batch, x.groups}}));
  const c10::List<bool> wanted = call["grad_input_mask"].toBoolList();
  call.require(wanted.size() == 3, "grad_input_mask must have 3 items, but got ", wanted.size());

  const Tensor normalized = by_channel(by_group(x.input).sub(mean).mul_(rstd));
  const Tensor weight = wide(x.weight).unsqueeze(1);
  const Tensor scaled = normalized.mul(weight).add_(x.bias.unsqueeze(1)).mul_(swish_scale(call));
  const Tensor sigmoid = scaled.sigmoid();
  const Tensor slope = scaled.mul_(sigmoid.neg().add_(1)).add_(1).mul_(sigmoid);
  const Tensor dy = slope.mul_(by_channel(like(call, "grad", x.input)));
  const Tensor dx = through_norm(by_group(dy.mul(weight)), by_group(normalized), rstd);
  const Tensors gradients{dx.view_as(x.input), dy.mul(normalized).sum({0, 2}), dy.sum({0, 2})};
  Results results;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    // A chip always computes the first.
    const Tensor gradient = gradients[i].to(dtype);
    results.emplace_back(i == 0 || wanted.get(i) ? gradient : mark_unwritten(gradient));
  }
  return results;
}

Results gemma_rms_norm(const Call& call) {
  const Tensor self = checked_input(call, "self");
  const Tensor gamma = checked_gamma(call, self, {self.scalar_type()});
  return invoke("npu_rms_norm", {self, wide(gamma).add(1), call["epsilon"]});
}

/// rstd, the result and the sum.
Results add_rms_norm_v2_functional(const Call& call) {
  const Tensor x1 = checked_input(call, "x1");
  const Results results = invoke(
      "npu::npu_add_rms_norm",
      {x1, like(call, "x2", x1), checked_gamma(call, x1, {x1.scalar_type()}), call["epsilon"]});
  return {results[1], results[0], results[2]};
}

Results add_rms_norm_v2(const Call& call) {
  const Results results = add_rms_norm_v2_functional(call);
  call.tensor("x1").copy_(results[1].toTensor());
  call.tensor("x2").copy_(results[2].toTensor());
  return {results[0]};
}

/// The unrounded RMS norm of rows, with the call's gamma and beta, and rstd. Upstream gives rstd
/// only when `trained` needs a gradient.
std::pair<Tensor, Tensor> shifted_rms_norm(const Call& call, const Tensor& x, const Tensor& trained,
                                           Dtypes dtypes) {
  const auto row = [&](const char* name) {
    const Tensor values = call.shaped(name, dtypes, {{x.sym_size(-1)}, {1, x.sym_size(-1)}});
    return values.defined() ? wide(values).flatten() : values;
  };
  const Results results = invoke("npu_rms_norm", {wide(x), row("gamma"), call["epsilon"]});
  const Tensor& y = results[0].toTensor();
  if (const Tensor beta = row("beta"); beta.defined()) y.add_(beta);
  return {y, trained.requires_grad() ? results[1].toTensor() : call.empty({0}, at::kFloat)};
}

/// The codes and rstd. There is one scale, or `width` of them.
Results quantized_rms_norm(const Call& call, const c10::SymInt& width, bool divide) {
  const Tensor x = call.tensor("x");
  const Code code = code_argument(call, "dst_dtype", {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8});
  const Tensor scale = call.shaped("scale", kFloats, {{width}, {1}});
  if (scale.scalar_type() != at::kFloat) call.tensor("scale", {x.scalar_type()});
  const Tensor offset =
      call.shaped("offset", {at::kChar, at::kInt, scale.scalar_type()}, {scale.sym_sizes()});
  const auto [y, rstd] = shifted_rms_norm(call, x, x, {x.scalar_type()});
  divide ? y.div_(scale) : y.mul_(scale);
  if (offset.defined()) y.add_(offset);
  return {encoded(call, y, code), rstd};
}

Results rms_norm_quant(const Call& call) {
  const Tensor x = checked_input(call, "x");
  if (!is_chip(Generation::k950)) {
    call.tensor("x", kHalves);
    call.tensor("scale", {x.scalar_type()});
    call.tensor("offset", {at::kChar});
  }
  // Upstream's document multiplies, but the reference of all its tests divides.
  return {quantized_rms_norm(call, 1, /*divide=*/true)[0]};
}

Results rms_norm_quant_v2(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  return quantized_rms_norm(call, checked_input(call, "x").sym_size(-1), call.flag("div_mode"));
}

/// The codes, their scales and rstd. `name` is the argument that `x` was made from.
Results microscaled_rms_norm(const Call& call, const char* name, const Tensor& x) {
  code_argument(call, "dst_type", {kE4M3, kE5M2, kE2M1, kE1M2});
  call.tensor(name, {}, 1, 7);
  const Tensor given = call.tensor(name, kHalves);
  const auto [y, rstd] = shifted_rms_norm(call, x, given, {given.scalar_type(), at::kFloat});
  Results results = invoke("npu_dynamic_mx_quant", {y},
                           {{"round_mode", call["round_mode"]},
                            {"dst_type", call["dst_type"]},
                            {"scale_alg", call["scale_alg"]}});
  results.emplace_back(rstd);
  return results;
}

Results rms_norm_dynamic_mx_quant(const Call& call) {
  return microscaled_rms_norm(call, "x", checked_input(call, "x"));
}

Results add_rms_norm_dynamic_mx_quant(const Call& call) {
  const auto [sum, dtype] = residual_sum(call);
  const Tensor x1 = call.tensor("x1");
  call.require(x1.requires_grad() == like(call, "x2", x1).requires_grad(),
               "The requires_grad of x1 and x2 must be consistent");
  const Results results = microscaled_rms_norm(call, "x1", sum);
  return {results[0], sum.to(dtype), results[1], results[2]};
}

const Operators kOperators{
    {.schema = "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float "
               "epsilon=1e-05, bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = add_layer_norm,
     .gradient = Autodiff{.statistics = {1, 2}}},
    {.schema = "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, "
               "Tensor mean, Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = add_layer_norm_backward},
    {.schema = "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, "
               "float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
     .run = deep_norm,
     .gradient = Autodiff{.statistics = {0, 1}}},
    {.schema = "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, "
               "Tensor rstd, float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = deep_norm_backward},
    {.schema = "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float "
               "eps=0.00001) -> (Tensor, Tensor, Tensor)",
     .run = group_norm_silu},
    {.schema = "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
               "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = group_norm_swish,
     .gradient = Autodiff{.statistics = {1, 2}}},
    {.schema = "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor "
               "weight, Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? "
               "swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = group_norm_swish_grad},
    {.schema =
         "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
     .run = gemma_rms_norm,
     .tuned = true},
    {.schema = "npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float "
               "epsilon=1e-06) -> Tensor",
     .run = add_rms_norm_v2,
     .tuned = true},
    {.schema = "npu_add_rms_norm_v2_functional(Tensor x1, Tensor x2, Tensor gamma, float "
               "epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
     .run = add_rms_norm_v2_functional,
     .tuned = true},
    {.schema = "npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor "
               "offset, float epsilon=1e-06, *, int? dst_dtype=None) -> Tensor",
     .run = rms_norm_quant},
    {.schema = "npu_rms_norm_quant_v2(Tensor x, Tensor gamma, Tensor scale, *, Tensor? "
               "offset=None, Tensor? beta=None, float epsilon=1e-06, bool div_mode=True, int? "
               "dst_dtype=None) -> (Tensor, Tensor)",
     .run = rms_norm_quant_v2},
    {.schema = "npu_rms_norm_dynamic_mx_quant(Tensor x, Tensor gamma, *, Tensor? beta=None, float "
               "epsilon=1e-06, int scale_alg=0, str round_mode='rint', int dst_type=296) -> "
               "(Tensor, Tensor, Tensor)",
     .run = rms_norm_dynamic_mx_quant},
    {.schema = "npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? "
               "beta=None, float epsilon=1e-06, int scale_alg=0, str round_mode='rint', int "
               "dst_type=296) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = add_rms_norm_dynamic_mx_quant},
};

}  // namespace
}  // namespace foothill::npu::fused_norms
