#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/quantize/grid.h"

namespace foothill {

/// Factors that change from one group of the depth to the next. With g a group:
///
///   total = sum of (left_g - left_zero) @ (right_g - right_zero_g) * right_scale_g * left_scale_g
///   out = (total + offset) * row_scale + bias
///
/// Only right_scale is needed. The grids of an operand cover that operand, and the others `out`.
struct GroupScaling {
  std::int64_t depth = 0;     ///< Of a group. It is even, and the last group may be shorter.
  std::int8_t left_zero = 0;  ///< Only for an int8 `left` with unit column stride.
  Grid left_scale = {};
  Grid right_zero = {};
  Grid right_scale = {};
  Grid offset = {};
  Grid row_scale = {};
  Grid bias = {};
};

/// The product of int8 or int4 operands: exact within each group, and in float32 across them.
/// `out` has a float type and unit column stride.
void groupwise_matmul(const Matrix& left, const Matrix& right, const GroupScaling& scaling,
                      const MutableMatrix& out, const Context& context);

}  // namespace foothill
