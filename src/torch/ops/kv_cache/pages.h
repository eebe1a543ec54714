// Paged caches. "Pages" is a view (pages, tokens, pieces, width) of a cache, whatever its layout. A
// slot counts tokens across pages.

#pragma once

#include <cstdint>
#include <vector>

#include "torch/ops/core/call.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {

/// The width of MLA's compressed key.
inline constexpr std::int64_t kLatentWidth = 512;
/// The slot of a padding token, which is not stored.
inline constexpr std::int64_t kNoSlot = -1;

/// The pages of a cache (pages, tokens, heads, width) whose bytes lie in the NZ order: each page
/// has the first 32 bytes of all its tokens, then the next 32.
at::Tensor as_nz_pages(const Call& call, const char* name, const at::Tensor& cache);

/// The elements of an index tensor, each kNoSlot or a slot of `pages`.
Integers slots_of(const Call& call, const char* name, const at::Tensor& pages);

/// Reports two tokens with different rows and one slot, for which the chip's cores race. `rows`
/// holds a row for each slot.
void report_shared_slots(const Call& call, const Integers& slots, const at::Tensor& rows);

/// `rows` holds a row of the pages' dtype for each slot, in any shape. Slots must be valid.
void store_rows(const at::Tensor& pages, const Integers& slots, const at::Tensor& rows);

/// A new tensor (slots, pieces, width). Slots must be valid, and not kNoSlot.
at::Tensor load_rows(const at::Tensor& pages, const Integers& slots);

/// An argument that names, for each sequence, the pages that hold its tokens. Only the entries
/// that are asked for need to be valid.
class BlockTable {
 public:
  BlockTable(const Call& call, const char* name, const at::Tensor& pages, std::int64_t sequences);

  /// How many tokens a row has room for.
  std::int64_t capacity() const { return columns_ * page_size_; }
  std::int64_t page(std::int64_t sequence, std::int64_t column) const;
  std::int64_t slot(std::int64_t sequence, std::int64_t token) const {
    return page(sequence, token / page_size_) * page_size_ + token % page_size_;
  }

 private:
  const char* op_;
  const char* name_;
  Integers entries_;
  std::int64_t columns_;
  std::int64_t pages_;
  std::int64_t page_size_;
};

/// The tensor that an operator writes: the argument, or in a `_functional` form a copy.
at::Tensor writable(const Call& call, const at::Tensor& argument);
bool is_functional(const Call& call);

}  // namespace foothill::npu
