#include "triton/write_ledger.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "support/integers.h"

namespace foothill::triton {

std::optional<WriteLedger::Conflict> WriteLedger::enter(Page& page, Stretch stretch,
                                                        const std::byte* to,
                                                        const std::byte* from) {
  std::optional<Conflict> conflict;
  const std::int64_t start = stretch.begin;
  auto next = std::ranges::upper_bound(page, stretch.begin, {}, &Stretch::end);
  while (stretch.begin < stretch.end) {
    std::uint16_t end = stretch.end;
    if (next != page.end() && next->begin <= stretch.begin) {
      end = std::min(end, next->end);
      if (next->program != stretch.program && !conflict) {
        // Programs may store the same bytes, as overlapping tails do.
        const std::int64_t first = stretch.begin - start;
        const std::byte* last = to + (end - start);
        const std::byte* different = std::mismatch(to + first, last, from + first).first;
        if (different != last) conflict = {std::bit_cast<std::int64_t>(different), next->program};
      }
      ++next;
    } else {
      if (next != page.end()) end = std::min(end, next->begin);
      if (next != page.begin() && next[-1].end == stretch.begin &&
          next[-1].program == stretch.program) {
        next[-1].end = end;
      } else {
        next = page.insert(next, {stretch.begin, end, stretch.program}) + 1;
      }
    }
    stretch.begin = end;
  }
  return conflict;
}

std::optional<WriteLedger::Conflict> WriteLedger::write(std::int64_t program, std::byte* to,
                                                        const std::byte* from, std::int64_t size) {
  std::optional<Conflict> first;
  while (size > 0) {
    const auto address = std::bit_cast<std::int64_t>(to);
    const std::int64_t page = address / kPageBytes;
    const std::int64_t begin = address % kPageBytes;
    const std::int64_t length = smaller(size, kPageBytes - begin);
    const Stretch stretch{static_cast<std::uint16_t>(begin),
                          static_cast<std::uint16_t>(begin + length),
                          static_cast<std::int32_t>(program)};
    Shard& shard = shards_[page % shards_.size()];
    const std::lock_guard lock(shard.mutex);
    const std::optional<Conflict> conflict = enter(shard.pages[page], stretch, to, from);
    if (!first) first = conflict;
    std::memcpy(to, from, length);
    to += length;
    from += length;
    size -= length;
  }
  return first;
}

}  // namespace foothill::triton
