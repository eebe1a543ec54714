// A fused loop's program, with the sizes and the memory of one call.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/elementwise/program.h"

namespace foothill::fusion {

inline constexpr int kMaxRowAxes = 8;
/// A number for each axis of the rows, the innermost first.
using RowAxes = std::array<std::int64_t, kMaxRowAxes>;

/// An input or an output, of floats, or of truth values as int8. Strides count elements, and are 0
/// where an input is broadcast. An output overlaps nothing, and its columns are adjacent. Sums are
/// one row.
struct StridedRows {
  void* data;
  DType dtype;
  RowAxes row_strides;
  std::int64_t column_stride;
};

struct Loop {
  const Program& program;
  RowAxes sizes;                 ///< 1 beyond the last axis.
  std::vector<Columns> columns;  ///< What the program made of the inputs and the numbers.
  std::span<const double> numbers;
  std::vector<StridedRows> inputs;
  std::vector<StridedRows> outputs;
};

}  // namespace foothill::fusion
