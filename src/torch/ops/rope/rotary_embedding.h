// Rotary embedding as a step of other operators.

#pragma once

#include "torch/ops/core/operator.h"

namespace foothill::npu {

/// DeepSeek's rope: moves the even elements before the odd ones, then rotates the two halves. All
/// have 3 or 4 dimensions, and the result has the dtype of `x`.
inline Tensor interleave_rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Tensor halves = x.unflatten(-1, {x.size(-1) / 2, 2}).transpose(-1, -2).flatten(-2);
  return invoke("npu_rotary_mul", {halves, cos, sin})[0].toTensor();
}

}  // namespace foothill::npu
