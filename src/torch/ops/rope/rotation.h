// Rotary embedding as a step of operators. Tensors have 3 or 4 dimensions, and the tables
// broadcast.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// How far apart the elements of a pair are.
inline c10::SymInt span_of(std::string_view mode, const c10::SymInt& width) {
  return mode == "interleave" ? 1 : width / (mode == "half" ? 2 : 4);
}

inline Tensor with_dense_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

/// Writes as much of each row as the tables cover. All have one dtype. `out` has dense rows, and
/// may be `x`.
void write_rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, std::string_view mode,
                   const Tensor& out);

/// DeepSeek's rope: moves the even elements before the odd ones, then rotates the two halves. The
/// result has the dtype of `x`.
Tensor interleave_rope(const Tensor& x, const Tensor& cos, const Tensor& sin);

}  // namespace foothill::npu
