#include "torch/ops/quant/row_groups.h"

#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu {

std::vector<Band> equal_bands(std::int64_t rows, std::int64_t height) {
  std::vector<Band> bands;
  for (std::int64_t row = 0; row < rows; row += height) bands.push_back({row, height});
  return bands;
}

std::vector<Band> row_groups(const Call& call, const char* name, Grouping grouping,
                             const c10::SymInt& rows, bool all_rows) {
  if (!call.has_values()) return {};
  const std::int64_t total = rows.expect_int();
  if (!call.given(name)) return {{0, total}};
  std::vector<Band> groups;
  std::int64_t covered = 0;
  for (const std::int64_t item : call.integers(name, 0, total)) {
    const std::int64_t count = grouping == Grouping::kSizes ? item : item - covered;
    call.require(count >= 0, name, " holds cumulative ends and must not decrease, but got ", item,
                 " after ", covered, " at position ", groups.size());
    groups.push_back({covered, count});
    covered += count;
  }
  call.require(all_rows ? covered == total : covered <= total, name, " must cover ",
               all_rows ? "all " : "at most ", total, " rows, but covers ", covered);
  return groups;
}

void scale_groups(const Tensor& rows, const std::vector<Band>& groups, const Tensor& scales) {
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    if (groups[i].count > 0 && scales.defined()) rows_in(rows, groups[i]).mul_(scales[i]);
  }
}

void mark_ungrouped(const Tensor& rows, const std::vector<Band>& groups) {
  if (groups.empty()) return;
  const std::int64_t end = groups.back().first + groups.back().count;
  if (end < rows.size(0)) mark_unwritten(rows.slice(0, end));
}

}  // namespace foothill::npu
