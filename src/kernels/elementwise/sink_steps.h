// The vectorised steps by which a fused loop's results leave their strips.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

/// The rows of a strip follow one another.
struct SinkTable {
  /// Into adjacent columns. Values that are `exact` are bfloat16 already, and are not rounded.
  void (*store_bfloat16)(const float* strip, bool exact, const MutableMatrix& target);
  /// Adds each row to `sums`.
  void (*add_rows)(const float* strip, std::int64_t rows, std::int64_t columns, double* sums);
};

}  // namespace foothill
