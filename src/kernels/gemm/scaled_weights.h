#pragma once

#include "foothill/matmul.h"

namespace foothill {

/// Integers that stand for `(value + offset) * scale`.
struct ScaledWeights {
  Matrix values;   ///< int8 or int4.
  Matrix scales;   ///< A row for each group. Any type but int4, and any strides.
  Matrix offsets;  ///< The same, or none.
  /// Rows of `values` in a group: all of them, or a multiple of 32.
  std::int64_t group_size = 0;
};

/// With more rows than this, weights are rounded to the left's type a block at a time. With up to
/// this many they are unpacked in registers, and the scales apply to each group's float32 sum.
inline constexpr std::int64_t kMaxUnroundedRows = 4;

/// matmul() for a float16 or bfloat16 left operand. The caller has checked the arguments, and none
/// is empty.
void matmul_scaled(const Matrix& left, const ScaledWeights& right, const MutableMatrix& out,
                   const Epilogue& epilogue, const Context& context);

}  // namespace foothill
