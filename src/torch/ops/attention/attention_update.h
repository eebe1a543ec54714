#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu::attention {

/// Attention over all keys, from its parts. `lse` and `outs` are stacked, and `outs` has one more
/// dimension. Returns the float32 result and its log-sum-exp.
std::pair<Tensor, Tensor> merge_parts(const Tensor& lse, const Tensor& outs);

}  // namespace foothill::npu::attention
