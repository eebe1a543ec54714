#include "torch/ops/kv_cache/pages.h"

#include <bit>
#include <cstring>
#include <functional>

#include "kernels/rowwise/copy_blocks.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {
namespace {

/// Where a slot's row starts in the pages, in elements.
auto slot_offsets(const Tensor& pages) {
  return [size = pages.size(1), of_page = pages.stride(0), of_token = pages.stride(1)](
             std::int64_t slot) { return slot / size * of_page + slot % size * of_token; };
}

/// Whether two tokens have one slot. A hash table tells that much sooner than sorting does.
bool has_repeats(const Integers& slots) {
  if (std::ranges::adjacent_find(slots, std::greater_equal{}) == slots.end()) return false;
  const auto bits = static_cast<int>(std::bit_width(slots.size())) + 1;
  Integers table(std::size_t{1} << bits, kNoSlot);
  for (const std::int64_t slot : slots) {
    if (slot == kNoSlot) continue;
    std::size_t place = static_cast<std::uint64_t>(slot) * 0x9E3779B97F4A7C15 >> (64 - bits);
    for (; table[place] != kNoSlot; place = (place + 1) & (table.size() - 1)) {
      if (table[place] == slot) return true;
    }
    table[place] = slot;
  }
  return false;
}

}  // namespace

Integers slots_of(const Call& call, const char* name, const Tensor& pages) {
  return call.integers(name, kNoSlot, pages.size(0) * pages.size(1) - 1);
}

void report_shared_slots(const Call& call, const Integers& slots, const Tensor& rows) {
  if (!finds_hazards() || rows.numel() == 0 || !has_repeats(slots)) return;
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
  const std::array shape{std::ssize(slots), pages.size(2), pages.size(3)};
  Tensor from = rows.sizes().equals(shape) ? rows : rows.reshape(shape);
  if (from.is_alias_of(pages)) from = from.clone();
  const auto offset_of = slot_offsets(pages);
  std::vector<BlockCopy> copies;
  copies.reserve(slots.size());
  for (std::int64_t i = 0, stride = from.stride(0); i < std::ssize(slots); ++i) {
    if (slots[i] != kNoSlot) copies.push_back({offset_of(slots[i]), i * stride});
  }
  const std::array block{BlockAxis{shape[1], pages.stride(2), from.stride(1)},
                         BlockAxis{shape[2], pages.stride(3), from.stride(2)}};
  copy_blocks(from.const_data_ptr(), output_data(pages), pages.element_size(), block, copies,
              kernel_context());
}

Tensor load_rows(const Tensor& pages, const Integers& slots) {
  Tensor rows = pages.new_empty({std::ssize(slots), pages.size(2), pages.size(3)});
  const auto offset_of = slot_offsets(pages);
  std::vector<BlockCopy> copies(slots.size());
  for (std::int64_t i = 0, stride = rows.stride(0); i < std::ssize(slots); ++i) {
    copies[i] = {i * stride, offset_of(slots[i])};
  }
  const std::array block{BlockAxis{rows.size(1), rows.stride(1), pages.stride(2)},
                         BlockAxis{rows.size(2), rows.stride(2), pages.stride(3)}};
  copy_blocks(pages.const_data_ptr(), output_data(rows), pages.element_size(), block, copies,
              kernel_context());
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
