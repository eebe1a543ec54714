// RMS norm over the last dimension, as a step of other operators.

#pragma once

#include "torch/ops/core/operator.h"

namespace foothill::npu {

inline Tensor float32_rms_norm(const Tensor& x, const Tensor& gamma, double epsilon) {
  return invoke("npu_rms_norm", {x.to(at::kFloat), gamma.to(at::kFloat), epsilon})[0].toTensor();
}

/// The factor of each row, one element wide. Unlike npu_rms_norm's, it has a gradient.
inline Tensor rms_norm_rstd(const Tensor& x, double epsilon) {
  return x.square().mean(-1, /*keepdim=*/true).add(epsilon).rsqrt();
}

}  // namespace foothill::npu
