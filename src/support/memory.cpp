#include "support/memory.h"

#include <sys/mman.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <new>
#include <utility>

#include "support/integers.h"

namespace foothill {
namespace {

constexpr std::int64_t kCacheLine = 64;
constexpr std::int64_t kHugePage = std::int64_t{2} << 20;
#if defined(__SANITIZE_ADDRESS__)
constexpr std::int64_t kMaxCachedBytes = 0;  // A reused block may be larger, and hide an overrun.
#else
constexpr std::int64_t kMaxCachedBytes = std::int64_t{32} << 20;
#endif

/// A stack, so that a kernel that is called again gets the same blocks for the same purposes.
struct ScratchCache {
  struct Block {
    AlignedBytes memory;
    std::int64_t capacity = 0;
  };
  std::array<Block, 32> blocks;
  std::size_t count = 0;
  std::int64_t total = 0;
};

thread_local ScratchCache cache;

/// Says what happened, without allocating.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::int64_t size) {
    std::snprintf(text_.data(), text_.size(),
                  "The host is out of memory: Foothill's kernel asked for %" PRId64 " bytes", size);
  }
  const char* what() const noexcept override { return text_.data(); }

 private:
  std::array<char, 96> text_;
};

}  // namespace

AlignedBytes allocate_aligned(std::int64_t size) {
  const std::int64_t alignment = size >= kHugePage ? kHugePage : kCacheLine;
  void* memory = nullptr;
  if (size < 0 || posix_memalign(&memory, alignment, size) != 0) throw OutOfMemory(size);
  if (alignment == kHugePage) madvise(memory, round_down(size, kHugePage), MADV_HUGEPAGE);
  return AlignedBytes(static_cast<std::byte*>(memory));
}

Scratch::Scratch(std::int64_t size) {
  if (size == 0) return;
  if (ScratchCache& mine = cache; mine.count > 0) {
    auto& block = mine.blocks[--mine.count];
    memory_ = std::move(block.memory);
    capacity_ = block.capacity;
    mine.total -= capacity_;
  }
  if (size < 0 || capacity_ < size) {
    memory_.reset();
    memory_ = allocate_aligned(size);
    capacity_ = size;
  }
}

Scratch::~Scratch() {
  if (!memory_) return;
  ScratchCache& mine = cache;
  if (mine.count == mine.blocks.size() || mine.total + capacity_ > kMaxCachedBytes) return;
  mine.blocks[mine.count++] = {std::move(memory_), capacity_};
  mine.total += capacity_;
}

}  // namespace foothill
