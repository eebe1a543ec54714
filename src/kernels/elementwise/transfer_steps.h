// Moves a block of rows between strided memory and a strip, in which they follow one another.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

/// How far past its last element `TransferTable::expand` may write.
inline constexpr std::int64_t kStripPadding = 16;

/// The matrices are int8 or floats. Neither stride need be 1, except that of a target's columns.
struct TransferTable {
  void (*load)(const Matrix& source, float* strip);
  void (*store)(const float* strip, const MutableMatrix& target);
  /// Repeats each of `rows` values `columns` times.
  void (*expand)(const float* values, std::int64_t rows, std::int64_t columns, float* strip);
  /// Adds each row to `sums`.
  void (*add_rows)(const float* strip, std::int64_t rows, std::int64_t columns, double* sums);
};

}  // namespace foothill
