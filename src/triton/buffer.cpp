#include "triton/buffer.h"

#include <array>
#include <bit>
#include <new>

#include "support/integers.h"
#include "support/memory.h"

namespace foothill::triton {

/// A thread's free buffers, in a list for each capacity.
class Buffer::Cache {
 public:
  static Cache& of_this_thread() {
    thread_local Cache cache;
    return cache;
  }

  ~Cache() {
    for (Header* header : lists_) {
      while (header != nullptr) Free()(std::exchange(header, header->next));
    }
  }

  Header* take(int order) {
    const std::int64_t capacity = std::int64_t{1} << order;
    void* memory = lists_[order];
    if (memory == nullptr) {
      memory = allocate_aligned(capacity + std::int64_t{sizeof(Header)}).release();
    } else {
      lists_[order] = lists_[order]->next;
      bytes_ -= capacity;
    }
    return new (memory) Header{1, order, nullptr};
  }

  void put(Header* header) {
    const std::int64_t capacity = std::int64_t{1} << header->order;
    if (bytes_ + capacity > kMaxBytes) return Free()(header);
    header->next = std::exchange(lists_[header->order], header);
    bytes_ += capacity;
  }

 private:
  static constexpr std::int64_t kMaxBytes = 16 << 20;

  std::array<Header*, 64> lists_{};
  std::int64_t bytes_ = 0;
};

Buffer::Buffer(std::int64_t bytes)
    : header_(Cache::of_this_thread().take(
          static_cast<int>(std::bit_width(static_cast<std::uint64_t>(larger(bytes, 256) - 1))))) {}

void Buffer::recycle(Header* header) { Cache::of_this_thread().put(header); }

}  // namespace foothill::triton
