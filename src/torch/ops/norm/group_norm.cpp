// GroupNorm, followed by SiLU or Swish.

#include "kernels/reduction/fused_norms.h"
#include "torch/ops/core/floats.h"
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

  void check_differentiable(const Call& call) const {
    call.require(channels / groups <= 4000, "a gradient needs at most 4000 ",
                 "channels in a group, but got ", groups, " groups for shape ", input.sym_sizes());
  }
};

/// The operands as the kernels take them. The call must have values.
struct Prepared {
  explicit Prepared(const Operands& in)
      : in(in),
        gamma(floats_of(in.weight)),
        beta(floats_of(in.bias)),
        mean(x.size(0) * in.groups),
        rstd(mean.size()) {
    gamma.resize(x.size(1), 1);
    beta.resize(x.size(1), 0);
  }

  GroupNormSwish with(double epsilon, float scale) {
    const std::int64_t area = x.numel() / x.size(0) / x.size(1);
    return {{x.const_data_ptr(), kernel_dtype(in.dtype), x.size(0), x.size(1), area, in.groups},
            {gamma.data(), beta.data(), mean.data(), rstd.data()},
            epsilon,
            scale};
  }

  const Operands& in;
  const Tensor x = in.input.contiguous();
  std::vector<float> gamma, beta, mean, rstd;
};

Results normalize(const Call& call, const Operands& in, double epsilon, float scale,
                  c10::ScalarType of_statistics) {
  const Tensor y = call.empty_like(in.input);
  const Tensor mean = call.empty({in.batch, in.groups}, of_statistics);
  const Tensor rstd = call.empty_like(mean);
  if (!call.has_values()) return {y, mean, rstd};
  Prepared operands(in);
  group_norm_swish(operands.with(epsilon, scale), output_data(y), kernel_context());
  write_floats(operands.mean, mean);
  write_floats(operands.rstd, rstd);
  return {y, mean, rstd};
}

Results silu(const Call& call) {
  const Operands in(call, "group", /*allow_float32=*/true);
  const double epsilon = call.real("eps");
  call.require(epsilon > 0, "eps must be above 0, but got ", epsilon);
  const bool like_weight = is_chip(Generation::k950) && in.weight.defined();
  return normalize(call, in, epsilon, 1, like_weight ? in.weight.scalar_type() : in.dtype);
}

float swish_scale(const Call& call) {
  return call.given("swish_scale") ? call.single("swish_scale") : 1;
}

double swish_epsilon(const Call& call) { return call.given("eps") ? call.real("eps") : 1e-5; }

Operands swish_operands(const Call& call) { return {call, "num_groups", /*allow_float32=*/false}; }

Results swish(const Call& call) {
  const Operands in = swish_operands(call);
  return normalize(call, in, swish_epsilon(call), swish_scale(call), in.dtype);
}

void check_backward(const Call& call, const Results& /*results*/, BackwardCall& /*backward*/) {
  swish_operands(call).check_differentiable(call);
}

/// Upstream's operator reads the statistics. Autograd's computes them again, since they were
/// rounded.
Results swish_grad(const Call& call) {
  const Operands in = swish_operands(call);
  in.check_differentiable(call);
  const bool has_statistics = call.has("mean");
  Tensor mean, rstd;
  c10::List<bool> wanted{true, true, true};
  if (has_statistics) {
    mean = call.shaped("mean", {in.dtype}, {{in.batch, in.groups}});
    rstd = call.like("rstd", mean);
    wanted = call["grad_input_mask"].toBoolList();
    call.require(wanted.size() == 3, "grad_input_mask must have 3 items, but got ", wanted.size());
  }
  const Tensor dy = call.like("grad", in.input);
  const Tensor dx = call.empty_like(dy);
  const Tensor dweight = call.empty_like(in.weight), dbias = call.empty_like(in.bias);
  if (!call.has_values()) return {dx, dweight, dbias};

  Prepared operands(in);
  if (has_statistics) {
    operands.mean = floats_of(mean);
    operands.rstd = floats_of(rstd);
  }
  std::vector<float> dgamma(dweight.numel()), dbeta(dbias.numel());
  group_norm_swish_backward(
      operands.with(swish_epsilon(call), swish_scale(call)), has_statistics,
      {dy.contiguous().const_data_ptr(), output_data(dx), dgamma.data(), dbeta.data()},
      kernel_context());
  write_floats(dgamma, dweight);
  write_floats(dbeta, dbias);
  return {dx, wanted.get(1) ? dweight : mark_unwritten(dweight),
          wanted.get(2) ? dbias : mark_unwritten(dbias)};
}

/// The kernel's gradients, or for a second derivative ones that autograd can follow.
Results swish_gradients(const Call& call) {
  const Operands in = swish_operands(call);
  const Tensor grad = call.tensor("grad");
  if (!is_followed(call, {grad, in.input, in.weight, in.bias})) {
    return invoke(
        "foothill::group_norm_swish_backward",
        {grad, in.input, in.groups, in.weight, in.bias, call["eps"], call["swish_scale"]});
  }
  const auto rows = [&](const Tensor& x, const c10::SymInt& count) {
    return as_float32(x).view_symint({in.batch, count, -1});
  };
  const auto by_group = [&](const Tensor& x) { return rows(x, in.groups); };
  const auto by_channel = [&](const Tensor& x) { return rows(x, in.channels); };
  const Tensor x = by_group(in.input);
  const auto [mean, rstd] = row_statistics(x, swish_epsilon(call));
  const Tensor normalized = by_channel(x.sub(mean).mul(rstd));
  const Tensor weight = as_float32(in.weight).unsqueeze(1);
  const Tensor scaled = normalized.mul(weight).add(in.bias.unsqueeze(1)).mul(swish_scale(call));
  const Tensor sigmoid = scaled.sigmoid();
  const Tensor dy = scaled.mul(sigmoid.neg().add(1)).add(1).mul(sigmoid).mul(by_channel(grad));
  const Tensor dx = normalize_backward(by_group(dy.mul(weight)), by_group(normalized), rstd);
  return {dx.view_as(in.input), dy.mul(normalized).sum(at::IntArrayRef{0, 2}),
          dy.sum(at::IntArrayRef{0, 2})};
}

const std::string kGradients =
    "(Tensor grad, Tensor input, int num_groups, Tensor weight, Tensor bias, float? eps, "
    "float? swish_scale) -> (Tensor, Tensor, Tensor)";

const Operators kOperators{
    {.schema = "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, "
               "float eps=0.00001) -> (Tensor, Tensor, Tensor)",
     .run = silu,
     .tuned = true,
     .notes = "`mean` and `rstd` have the input's dtype, or on the 950 the weight's."},
    {.schema = "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
               "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = swish,
     .gradient = Backward{.op = "foothill::group_norm_swish_gradients",
                          .inputs = "input, weight, bias",
                          .bind = "grad=grad",
                          .setup = check_backward,
                          .twice = true},
     .tuned = true,
     .notes = "`mean` and `rstd` have the input's dtype."},
    {.schema = "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, "
               "Tensor weight, Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, "
               "float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .run = swish_grad,
     .tuned = true,
     .notes = "It always computes the input's gradient. The other two are unwritten where "
              "`grad_input_mask` is false."},
    {.schema = "foothill::group_norm_swish_gradients" + kGradients,
     .run = swish_gradients,
     .gradient = Autodiff{},
     .decomposed = true},
    {.schema = "foothill::group_norm_swish_backward" + kGradients,
     .run = swish_grad,
     .tuned = true,
     .name = "npu_group_norm_swish"},
};

}  // namespace
}  // namespace foothill::npu::norms::group_norm_ops
