#include "torch/ops/kv_cache/pages.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu {
namespace {

constexpr std::int64_t kPieceBytes = 32;

/// Calls `copy(offset in the pages, offset in dense rows, size)`, in bytes, for each dense run.
template <class Copy>
void for_each_run(const at::Tensor& pages, const Integers& slots, const Copy& copy) {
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

at::Tensor as_nz_pages(const Call& call, const char* name, const at::Tensor& cache) {
  const std::int64_t width = kPieceBytes / cache.element_size();
  const std::int64_t row = cache.size(2) * cache.size(3);
  TORCH_CHECK(row % width == 0 && cache.slice(0, 0, 1).is_contiguous(), call.op(),
              ": in the NZ order, ", name, " must have contiguous blocks and rows of a multiple ",
              "of 32 bytes, but got shape ", cache.sizes(), " and strides ", cache.strides());
  return cache.view({cache.size(0), row / width, cache.size(1), width}).transpose(1, 2);
}

Integers slots_of(const Call& call, const char* name, const at::Tensor& pages) {
  return call.integers(name, kNoSlot, pages.size(0) * pages.size(1) - 1);
}

void report_shared_slots(const Call& call, const Integers& slots, const at::Tensor& rows) {
  if (std::ranges::adjacent_find(slots, std::greater_equal{}) == slots.end() || !finds_hazards() ||
      rows.numel() == 0) {
    return;
  }
  std::vector<std::pair<std::int64_t, std::size_t>> writes;
  for (std::size_t token = 0; token < slots.size(); ++token) {
    if (slots[token] != kNoSlot) writes.emplace_back(slots[token], token);
  }
  std::ranges::sort(writes);
  at::Tensor dense;
  for (std::size_t i = 1; i < writes.size(); ++i) {
    const auto [slot, token] = writes[i];
    const auto [slot_before, token_before] = writes[i - 1];
    if (slot != slot_before) continue;
    if (!dense.defined()) dense = rows.contiguous();
    const auto* const data = static_cast<const std::byte*>(dense.const_data_ptr());
    const std::size_t bytes = dense.nbytes() / slots.size();
    if (std::memcmp(data + token * bytes, data + token_before * bytes, bytes) == 0) continue;
    return report_argument(call.op(),
                           c10::str("tokens ", token_before, " and ", token, " both go to slot ",
                                    slot, ", and on a chip either may stay"),
                           "Give each token its own slot, and padding the slot -1.");
  }
}

void store_rows(const at::Tensor& pages, const Integers& slots, const at::Tensor& rows) {
  TORCH_INTERNAL_ASSERT(rows.dtype() == pages.dtype() &&
                        rows.numel() == std::ssize(slots) * pages.size(2) * pages.size(3));
  const at::Tensor dense = rows.contiguous();
  auto* const to = static_cast<std::byte*>(output_data(pages));
  const auto* const from = static_cast<const std::byte*>(dense.const_data_ptr());
  for_each_run(pages, slots, [&](std::int64_t paged, std::int64_t plain, std::int64_t size) {
    std::memmove(to + paged, from + plain, size);
  });
}

at::Tensor load_rows(const at::Tensor& pages, const Integers& slots) {
  at::Tensor rows = pages.new_empty({std::ssize(slots), pages.size(2), pages.size(3)});
  auto* const to = static_cast<std::byte*>(output_data(rows));
  const auto* const from = static_cast<const std::byte*>(pages.const_data_ptr());
  for_each_run(pages, slots, [&](std::int64_t paged, std::int64_t plain, std::int64_t size) {
    std::memcpy(to + plain, from + paged, size);
  });
  return rows;
}

BlockTable::BlockTable(const Call& call, const char* name, const at::Tensor& pages,
                       std::int64_t sequences)
    : op_(call.op()), name_(name), pages_(pages.size(0)), page_size_(pages.size(1)) {
  const at::Tensor table = call.needed(name, kIndices);
  TORCH_CHECK(table.dim() == 2 && table.size(0) >= sequences, op_, ": ", name, " must have a row ",
              "for each of the ", sequences, " sequences, but got shape ", table.sizes());
  TORCH_CHECK(page_size_ > 0, op_, ": a block of the cache must hold tokens, but got 0");
  entries_ = call.integers(name, std::numeric_limits<std::int64_t>::min());
  columns_ = table.size(1);
}

std::int64_t BlockTable::page(std::int64_t sequence, std::int64_t column) const {
  TORCH_CHECK(column < columns_, op_, ": ", name_, " must have at least ", column + 1,
              " columns for sequence ", sequence, ", but got ", columns_);
  const std::int64_t entry = entries_[sequence * columns_ + column];
  TORCH_CHECK(entry >= 0 && entry < pages_, op_, ": ", name_, "[", sequence, "][", column,
              "] must name one of the cache's ", pages_, " blocks, but got ", entry);
  return entry;
}

bool is_functional(const Call& call) {
  return std::string_view(call.op()).ends_with("_functional");
}

at::Tensor writable(const Call& call, const at::Tensor& argument) {
  return is_functional(call) ? argument.clone(at::MemoryFormat::Contiguous) : argument;
}

}  // namespace foothill::npu
