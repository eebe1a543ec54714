#pragma once

#include "torch/ops/core/shapes.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu {

/// The float32 product of two stacks of one dtype, without a float32 copy of either.
inline Tensor float32_matmul(const Tensor& left, const Tensor& right) {
  const Tensor sums = left.new_empty_symint(replace_last(left, 1, {right.size(-1)}),
                                            left.is_floating_point() ? at::kFloat : at::kInt);
  if (left.size(-1) == 0) return sums.zero_().to(at::kFloat);
  multiply_stacks(MatrixStack(left), MatrixStack(right), sums);
  return sums.to(at::kFloat);
}

}  // namespace foothill::npu
