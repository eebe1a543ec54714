// What the norms share: their checks, and the gradient of normalising.

#pragma once

#include "torch/ops/core/autograd.h"
#include "torch/ops/norm/float32_rms_norm.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::norms {

/// Its shape says which of the last dimensions of `x` are normalised.
inline Tensor checked_gamma(const Call& call, const Tensor& x, Dtypes dtypes) {
  Tensor gamma = call.tensor("gamma", dtypes);
  call.require(gamma.dim() <= x.dim(), "The gamma shape should not be bigger than self shape, ",
               "but got ", gamma.sym_sizes(), " and ", x.sym_sizes());
  call.check_rank("gamma", gamma, 1, x.dim());
  call.check_shape("gamma", gamma, {x.sym_sizes().slice(x.dim() - gamma.dim())});
  return gamma;
}

/// The dimensions of `x` that are not normalised, and then `ones` of size 1.
inline c10::SymDimVector statistic_shape(const Tensor& x, const Tensor& gamma, std::int64_t ones) {
  c10::SymDimVector shape(x.sym_sizes().slice(0, x.dim() - gamma.dim()));
  shape.append(ones, 1);
  return shape;
}

/// Contiguous too. An undefined tensor stays so.
inline Tensor as_float32(const Tensor& x) {
  return x.defined() ? x.to(at::kFloat).contiguous() : x;
}

/// Whether autograd wants the gradient of any of these.
inline bool is_followed(const Call& call, std::initializer_list<Tensor> inputs) {
  return std::ranges::any_of(inputs, [&](const Tensor& x) { return wants_gradient(call.op(), x); });
}

/// The mean and the rstd of each row, one element wide, with gradients.
inline std::pair<Tensor, Tensor> row_statistics(const Tensor& x, double epsilon) {
  const Tensor mean = x.mean(-1, /*keepdim=*/true);
  return {mean, rms_norm_rstd(x.sub(mean), epsilon)};
}

/// The gradient of rows, from that of the same rows once normalised.
inline Tensor normalize_backward(const Tensor& dy, const Tensor& normalized, const Tensor& rstd) {
  return dy.sub(dy.mean(-1, true))
      .sub_(normalized.mul(dy.mul(normalized).mean(-1, true)))
      .mul(rstd);
}

}  // namespace foothill::npu::norms
