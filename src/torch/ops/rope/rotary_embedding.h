// Rotary embedding as a step of other operators.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// DeepSeek's rope: moves the even elements before the odd ones, then rotates the two halves. All
/// have 3 or 4 dimensions, and the result has the dtype of `x`.
Tensor interleave_rope(const Tensor& x, const Tensor& cos, const Tensor& sin);

}  // namespace foothill::npu
