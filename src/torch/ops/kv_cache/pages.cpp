#include "torch/ops/kv_cache/pages.h"

#include <cstring>
#include <functional>

#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu {
namespace {

/// Calls `copy(offset in the pages, offset in dense rows, size)`, in bytes, for each dense run.
template <class Copy>
void for_each_run(const Tensor& pages, const Integers& slots, const Copy& copy) {
  const std::int64_t bytes = pages.element_size();
  const c10::IntArrayRef sizes = pages.sizes();
  const c10::IntArrayRef strides = pages.strides();
  const std::int64_t run = strides[3] == 1 ? sizes[3] : 1;
  for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
    if (slots[i] == kNoSlot) continue;
    const std::int64_t row = slots[i] / sizes[1] * strides[0] + slots[i] % sizes[1] * strides[1];
    for (std::int64_t piece = 0; piece < sizes[2]; ++piece) {
      for (std::int64_t j = 0; j < sizes[3]; j += run) {
        copy((row + piece * strides[2] + j * strides[3]) * bytes,
             ((i * sizes[2] + piece) * sizes[3] + j) * bytes, run * bytes);
      }
    }
  }
}

}  // namespace

Integers slots_of(const Call& call, const char* name, const Tensor& pages) {
  return call.integers(name, kNoSlot, pages.size(0) * pages.size(1) - 1);
}

void report_shared_slots(const Call& call, const Integers& slots, const Tensor& rows) {
  if (std::ranges::adjacent_find(slots, std::greater_equal{}) == slots.end() || !finds_hazards() ||
      rows.numel() == 0) {
    return;
  }
  std::vector<std::pair<std::int64_t, std::size_t>> writes;
  for (std::size_t token = 0; token < slots.size(); ++token) {
    if (slots[token] != kNoSlot) writes.emplace_back(slots[token], token);
  }
  std::ranges::sort(writes);
  Tensor dense;
  for (std::size_t i = 1; i < writes.size(); ++i) {
    const auto [slot, token] = writes[i];
    const auto [slot_before, token_before] = writes[i - 1];
    if (slot != slot_before) continue;
    if (!dense.defined()) dense = rows.contiguous();
    const auto* const data = static_cast<const std::byte*>(dense.const_data_ptr());
    const std::size_t bytes = dense.nbytes() / slots.size();
    if (std::memcmp(data + token * bytes, data + token_before * bytes, bytes) == 0) continue;
    return report_argument(call,
                           c10::str("tokens ", token_before, " and ", token, " both go to slot ",
                                    slot, ", and on a chip either may stay"),
                           "Give each token its own slot, and padding the slot -1.");
  }
}

void store_rows(const Tensor& pages, const Integers& slots, const Tensor& rows) {
  TORCH_INTERNAL_ASSERT(rows.dtype() == pages.dtype() &&
                        rows.numel() == std::ssize(slots) * pages.size(2) * pages.size(3));
  const Tensor dense = rows.contiguous();
  auto* const to = static_cast<std::byte*>(output_data(pages));
  const auto* const from = static_cast<const std::byte*>(dense.const_data_ptr());
  for_each_run(pages, slots, [&](std::int64_t paged, std::int64_t plain, std::int64_t size) {
    std::memmove(to + paged, from + plain, size);
  });
}

Tensor load_rows(const Tensor& pages, const Integers& slots) {
  Tensor rows = pages.new_empty({std::ssize(slots), pages.size(2), pages.size(3)});
  auto* const to = static_cast<std::byte*>(output_data(rows));
  const auto* const from = static_cast<const std::byte*>(pages.const_data_ptr());
  for_each_run(pages, slots, [&](std::int64_t paged, std::int64_t plain, std::int64_t size) {
    std::memcpy(to + plain, from + paged, size);
  });
  return rows;
}

BlockTable::BlockTable(const Call& call, const char* name, const Tensor& pages,
                       const c10::SymInt& sequences, Dtypes dtypes)
    : call_(call), name_(name) {
  const Tensor table = call.needed(name, dtypes);
  call.require(table.dim() == 2 && table.sym_size(0) >= sequences, name,
               " must have a row for each of the ", sequences, " sequences, but got shape ",
               table.sym_sizes());
  call.require(pages.sym_size(1) > 0, "a block of the cache must hold tokens, but got 0");
  if (!call.has_values()) return;
  entries_ = integers_of(table);
  columns_ = table.size(1);
  pages_ = pages.size(0);
  page_size_ = pages.size(1);
}

std::int64_t BlockTable::page(std::int64_t sequence, std::int64_t column) const {
  call_.require(column < columns_, name_, " must have at least ", column + 1,
                " columns for sequence ", sequence, ", but got ", columns_);
  const std::int64_t entry = entries_[sequence * columns_ + column];
  call_.require(entry >= 0 && entry < pages_, name_, "[", sequence, "][", column,
                "] must name one of the cache's ", pages_, " blocks, but got ", entry);
  return entry;
}

}  // namespace foothill::npu
