// Rotary position embedding. Callers have checked that the shapes agree.

#pragma once

#include <array>
#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// Dense rows along three axes. Strides count elements, and 0 repeats a row.
template <class Void>
struct RowGrid {
  Void* data;
  std::array<std::int64_t, 3> strides;
};

/// `x * cos + rotated(x) * sin`, where rotating makes `(-b, a)` of each pair `(a, b)`.
struct Rotation {
  DType dtype;
  std::array<std::int64_t, 3> sizes;
  std::int64_t width;  ///< Of a row: a multiple of `2 * span`.
  std::int64_t span;   ///< From the first element of a pair to the second.
  RowGrid<const void> x;
  RowGrid<const void> cos;
  RowGrid<const void> sin;
  RowGrid<void> out;  ///< May be `x`, unless that is deinterleaved.
  /// Whether the even elements of each row of `x` first move before its odd ones.
  bool deinterleaves = false;
};

void rotate(const Rotation& rotation, const Context& context);

}  // namespace foothill
