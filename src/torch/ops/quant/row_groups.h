// Rows that a list of sizes or of ends cuts into groups.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Rows that belong together.
struct Band {
  std::int64_t first;
  std::int64_t count;
};

inline Tensor rows_in(const Tensor& tensor, Band band) {
  return tensor.narrow(0, band.first, band.count);
}

/// Cuts `rows` rows into bands of one height, which is not 0.
std::vector<Band> equal_bands(std::int64_t rows, std::int64_t height);

/// How a list describes groups of rows.
enum class Grouping : std::uint8_t { kSizes, kEnds };

/// The groups that the integers `name` cut from the first of `rows` rows, or one of all rows for
/// None. Throws if they need more rows, or with `all_rows` fewer. None unless the call has values.
std::vector<Band> row_groups(const Call& call, const char* name, Grouping grouping,
                             const c10::SymInt& rows, bool all_rows = false);

/// Multiplies group g by `scales[g]`, unless that is undefined.
void scale_groups(const Tensor& rows, const std::vector<Band>& groups, const Tensor& scales);

/// Marks the rows that no group holds as unwritten, as a chip leaves them.
void mark_ungrouped(const Tensor& rows, const std::vector<Band>& groups);

}  // namespace foothill::npu
