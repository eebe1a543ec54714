#pragma once

#include "foothill/matmul.h"
#include "kernels/quantize/codes.h"

namespace foothill {

/// A view of one value for each group of the depth and each column. Without data, none.
struct GroupFactors {
  /// A row for each group, with any strides. Any type but int4; int8 holds E8M0 codes.
  Matrix values = {};
  /// From one group to the next but one: MX scales are stored in pairs.
  std::int64_t pair_stride = 2 * values.row_stride;
  std::int64_t columns = 1;  ///< That share a value. More than one needs float32.

  explicit operator bool() const { return values.data != nullptr; }
};

/// Codes that stand for `(value + offset) * scale`.
struct ScaledWeights {
  Matrix values;  ///< int8 or int4, which only gives the size of a code.
  GroupFactors scales = {};
  GroupFactors offsets = {};  ///< Only for integers beside a 16-bit left operand.
  /// Rows of `values` in a group. Fastest if that is all of them, or a multiple of 32.
  std::int64_t group_size = values.rows;
  /// An integer of that size, E4M3, E5M2, HiFloat8 or E2M1.
  Code code = values.dtype == DType::kInt4 ? Code::kInt4 : Code::kInt8;
  /// Whether the left operand's type is known to hold every weight, so that none needs rounding.
  bool exact = false;
};

/// Weights are rounded to the left operand's type, except integers beside up to this many rows:
/// then the scales apply to each group's float32 sum.
inline constexpr std::int64_t kMaxUnroundedRows = 4;

}  // namespace foothill
