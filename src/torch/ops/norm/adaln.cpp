// MindIE-SD's layer norms: the adaptive one of diffusion transformers, and the plain one.

#include <ATen/ops/native_layer_norm.h>

#include "torch/ops/core/operator.h"
#include "torch/ops/norm/operands.h"

namespace foothill::npu::norms::adaln_ops {
namespace {

/// The result, the means and the reciprocal deviations, computed in float32. With a `scale`, the
/// result is modulated.
Results normalize(const Call& call, const char* name, c10::SymIntArrayRef shape, double epsilon,
                  const Tensor& scale = {}, const Tensor& shift = {}) {
  const Tensor x = call.tensor(name, kFloats);
  const c10::ScalarType dtype = x.scalar_type();
  const std::int64_t leading = x.dim() - std::ssize(shape);
  call.require(!shape.empty() && leading >= 0 && x.sym_sizes().slice(leading).equals(shape),
               "the shape of ", name, " must end in ", shape, ", but got ", x.sym_sizes());
  const Tensor weight = call.shaped("weight", {dtype, at::kFloat}, {shape});
  const Tensor bias = call.shaped("bias", {dtype, at::kFloat}, {shape});
  const auto [y, mean, rstd] = at::native_layer_norm_symint(
      as_float32(x), shape, as_float32(weight), as_float32(bias), epsilon);
  if (scale.defined()) {
    const auto by_token = [&](const Tensor& row) {
      return as_float32(row.dim() < x.dim() ? row.unsqueeze(-2) : row);
    };
    y.mul_(by_token(scale).add(1)).add_(by_token(shift));
  }
  return {y.to(dtype), mean.to(dtype), rstd.to(dtype)};
}

Results layernorm(const Call& call) {
  call.mode("impl_mode", {0, 1, 2});
  const Integers shape = call.integers("normalized_shape");
  return normalize(call, "input", c10::SymDimVector(shape.begin(), shape.end()), call.real("eps"));
}

Results adaln_v2(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2, kMaxRank);
  // One row for each sequence, with or without its axis of tokens.
  const c10::SymInt width = x.sym_size(-1);
  const c10::SymDimVector row = replace_last(x, 2, {1, width}), flat = replace_last(x, 2, {width});
  const Tensor scale = call.shaped("scale", {x.scalar_type()}, {flat, row});
  const Tensor shift = call.shaped("shift", {x.scalar_type()}, {flat, row});
  const double epsilon = call.given("epsilon") ? call.real("epsilon") : 1e-5;
  return normalize(call, "x", {width}, epsilon, scale, shift);
}

Results adaln(const Call& call) { return {adaln_v2(call).front()}; }

const std::string kArguments =
    "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
    "float? epsilon=1e-5) -> ";

const Operators kOperators{
    {.schema = "mindiesd::adaln" + kArguments + "Tensor", .run = adaln, .name = "mindiesd.adaln"},
    {.schema = "mindiesd::adaln_v2" + kArguments + "(Tensor, Tensor, Tensor)",
     .run = adaln_v2,
     .name = "mindiesd.adaln_v2"},
    {.schema = "mindiesd::layernorm(Tensor input, int[] normalized_shape, Tensor? weight=None, "
               "Tensor? bias=None, float eps=1e-05, int impl_mode=0) -> (Tensor, Tensor, Tensor)",
     .run = layernorm,
     .name = "mindiesd.layernorm",
     .notes = "Every `impl_mode` gives the precise result."},
};

}  // namespace
}  // namespace foothill::npu::norms::adaln_ops
