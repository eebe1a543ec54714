// Rows that a list of sizes or of ends cuts into groups.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Rows that belong together.
struct Band {
  std::int64_t first;
  std::int64_t count;
};

inline at::Tensor rows_in(const at::Tensor& tensor, Band band) {
  return tensor.narrow(0, band.first, band.count);
}

/// Cuts `rows` rows into bands of one height, which is not 0.
std::vector<Band> equal_bands(std::int64_t rows, std::int64_t height);

/// It is an int32 vector.
void check_group_ends(const Call& check, const char* argument, const at::Tensor& ends);

/// The groups that such a vector of cumulative ends cuts `rows` rows into.
std::vector<Band> checked_groups(const Call& check, const char* argument, const at::Tensor& ends,
                                 std::int64_t rows);

/// How a list describes groups of rows.
enum class Grouping : std::uint8_t { kSizes, kEnds };

/// The groups that the integers `name` cut from the first of `rows` rows, or one of all rows for
/// None. Throws if they need more rows, or with `all_rows` fewer. None unless the call has values.
std::vector<Band> row_groups(const Call& call, const char* name, Grouping grouping,
                             const c10::SymInt& rows, bool all_rows = false);

}  // namespace foothill::npu
