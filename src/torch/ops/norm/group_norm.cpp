// GroupNorm, followed by SiLU or Swish.

#include <ATen/ops/native_group_norm.h>

#include "torch/ops/core/operator.h"
#include "torch/ops/norm/operands.h"

namespace foothill::npu::norms::group_norm_ops {
namespace {

struct Operands {
  const Tensor input;
  const c10::ScalarType dtype = input.scalar_type();
  const c10::SymInt batch = input.sym_size(0), channels = input.sym_size(1);
  const std::int64_t groups;
  Tensor weight, bias;

  Operands(const Call& call, const char* groups_name, bool allow_float32)
      : input(nonempty(call, "input", kFloats, 2)), groups(call.integer(groups_name, 1)) {
    call.require(channels % groups == 0, groups_name, " must divide the ",
                 "channels of input, but got ", groups, " for shape ", input.sym_sizes());
    const Dtypes dtypes = {dtype, allow_float32 ? at::kFloat : dtype};
    weight = call.shaped("weight", dtypes, {{channels}});
    bias = weight.defined() ? call.like("bias", weight) : call.shaped("bias", dtypes, {{channels}});
  }

  /// The result, the mean and rstd, all in float32.
  std::tuple<Tensor, Tensor, Tensor> normalized(double epsilon) const {
    return at::native_group_norm_symint(as_float32(input), as_float32(weight), as_float32(bias),
                                        batch, channels, input.sym_numel() / (batch * channels),
                                        groups, epsilon);
  }

  void check_differentiable(const Call& call) const {
    call.require(channels / groups <= 4000, "a gradient needs at most 4000 ",
                 "channels in a group, but got ", groups, " groups for shape ", input.sym_sizes());
  }
};

Results silu(const Call& call) {
  const Operands in(call, "group", /*allow_float32=*/true);
  const double epsilon = call.real("eps");
  call.require(epsilon > 0, "eps must be above 0, but got ", epsilon);
  const auto [y, mean, rstd] = in.normalized(epsilon);
  const bool like_weight = is_chip(Generation::k950) && in.weight.defined();
  const c10::ScalarType dtype = like_weight ? in.weight.scalar_type() : in.dtype;
  return {y.mul_(y.sigmoid()).to(in.dtype), mean.to(dtype), rstd.to(dtype)};
}

double swish_scale(const Call& call) {
  return call.given("swish_scale") ? call.real("swish_scale") : 1;
}

Results swish(const Call& call) {
  const Operands in(call, "num_groups", /*allow_float32=*/false);
  const auto [y, mean, rstd] = in.normalized(call.given("eps") ? call.real("eps") : 1e-5);
  if (y.requires_grad()) in.check_differentiable(call);
  const Tensor activated = y.mul(y.mul(swish_scale(call)).sigmoid());
  return {activated.to(in.dtype), mean.to(in.dtype), rstd.to(in.dtype)};
}

Results swish_grad(const Call& call) {
  const Operands in(call, "num_groups", /*allow_float32=*/false);
  in.check_differentiable(call);
  const auto rows = [&](const Tensor& x, const c10::SymInt& count) {
    return as_float32(x).view_symint({in.batch, count, -1});
  };
  const auto by_group = [&](const Tensor& x) { return rows(x, in.groups); };
  const auto by_channel = [&](const Tensor& x) { return rows(x, in.channels); };
  const Tensor mean = by_group(call.shaped("mean", {in.dtype}, {{in.batch, in.groups}}));
  const Tensor rstd = by_group(call.shaped("rstd", {in.dtype}, {{in.batch, in.groups}}));
  const c10::List<bool> wanted = call["grad_input_mask"].toBoolList();
  call.require(wanted.size() == 3, "grad_input_mask must have 3 items, but got ", wanted.size());

  const Tensor normalized = by_channel(by_group(in.input).sub(mean).mul_(rstd));
  const Tensor weight = as_float32(in.weight).unsqueeze(1);
  const Tensor scaled = normalized.mul(weight).add_(in.bias.unsqueeze(1)).mul_(swish_scale(call));
  const Tensor sigmoid = scaled.sigmoid();
  const Tensor slope = scaled.mul_(sigmoid.neg().add_(1)).add_(1).mul_(sigmoid);
  const Tensor dy = slope.mul_(by_channel(call.like("grad", in.input)));
  const Tensor dx = normalize_backward(by_group(dy.mul(weight)), by_group(normalized), rstd);
  const Tensor dweight = dy.mul(normalized).sum(at::IntArrayRef{0, 2}).to(in.dtype);
  const Tensor dbias = dy.sum(at::IntArrayRef{0, 2}).to(in.dtype);
  return {dx.view_as(in.input).to(in.dtype), wanted.get(1) ? dweight : mark_unwritten(dweight),
          wanted.get(2) ? dbias : mark_unwritten(dbias)};
}

const Operators kOperators{
    {.schema = "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, "
               "float eps=0.00001) -> (Tensor, Tensor, Tensor)",
     .run = silu,
     .notes = "`mean` and `rstd` have the input's dtype, or on the 950 the weight's."},
    {.schema = "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
               "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = swish,
     .gradient = Autodiff{.statistics = {1, 2}},
     .notes = "`mean` and `rstd` have the input's dtype."},
    {.schema = "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, "
               "Tensor weight, Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, "
               "float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = swish_grad,
     .notes = "It always computes the input's gradient. The other two are unwritten where "
              "`grad_input_mask` is false."},
};

}  // namespace
}  // namespace foothill::npu::norms::group_norm_ops
