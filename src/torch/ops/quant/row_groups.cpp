#include "torch/ops/quant/row_groups.h"

#include <numeric>

#include "torch/ops/core/integers.h"

namespace foothill::npu {
namespace {

std::vector<Band> bands_ending_at(const Call& check, const char* argument, const Integers& ends) {
  std::vector<Band> bands;
  std::int64_t first = 0;
  for (const std::int64_t end : ends) {
    check.require(end >= first, argument, " holds cumulative ends and must not ",
                  "decrease, but got ", end, " after ", first, " at position ", bands.size());
    bands.push_back({first, end - first});
    first = end;
  }
  return bands;
}

std::int64_t rows_covered(const std::vector<Band>& bands) {
  return bands.empty() ? 0 : bands.back().first + bands.back().count;
}

}  // namespace

std::vector<Band> equal_bands(std::int64_t rows, std::int64_t height) {
  std::vector<Band> bands;
  for (std::int64_t row = 0; row < rows; row += height) bands.push_back({row, height});
  return bands;
}

void check_group_ends(const Call& check, const char* argument, const at::Tensor& ends) {
  check.check_needed(argument, ends);
  check.check_tensor(argument, ends, {at::kInt});
  check.check_rank(argument, ends, 1, 1);
}

std::vector<Band> checked_groups(const Call& check, const char* argument, const at::Tensor& ends,
                                 std::int64_t rows) {
  std::vector<Band> groups = bands_ending_at(check, argument, integers_of(ends));
  const std::int64_t covered = rows_covered(groups);
  check.require(covered == rows, argument, " holds cumulative ends and must end ",
                "at the number of rows, ", rows, ", but got ", covered);
  return groups;
}

std::vector<Band> row_groups(const Call& call, const char* name, Grouping grouping,
                             const c10::SymInt& rows, bool all_rows) {
  if (!call.has_values()) return {};
  const std::int64_t most = rows.expect_int();
  if (!call.given(name)) return {{0, most}};
  Integers ends = call.integers(name, 0, most);
  if (grouping == Grouping::kSizes) std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Band> groups = bands_ending_at(call, name, ends);
  const std::int64_t covered = rows_covered(groups);
  call.require(all_rows ? covered == most : covered <= most, name, " must cover ",
               all_rows ? "all " : "at most ", most, " rows, but covers ", covered);
  return groups;
}

}  // namespace foothill::npu
