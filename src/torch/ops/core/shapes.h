// The shapes that follow from those of other tensors.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

inline c10::SymDimVector joined_sizes(c10::SymIntArrayRef head, c10::SymIntArrayRef tail) {
  c10::SymDimVector sizes(head);
  sizes.append(tail.begin(), tail.end());
  return sizes;
}

/// The shape of `x`, with `tail` in place of its last `count` dimensions.
inline c10::SymDimVector replace_last(const Tensor& x, std::int64_t count,
                                      c10::SymIntArrayRef tail) {
  return joined_sizes(x.sym_sizes().slice(0, x.dim() - count), tail);
}

}  // namespace foothill::npu
