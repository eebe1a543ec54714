#include "torch/device/pinned_allocator.h"

#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>

namespace foothill::npu {
namespace {

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static PinnedAllocator& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    bytes =
        std::max<std::size_t>(bytes, 1);  // An empty tensor too needs an address to be known by.
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex_);
    ends_[data] = static_cast<std::byte*>(data) + bytes;
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool contains(const void* data) {
    const std::scoped_lock lock(mutex_);
    const auto below = ends_.lower_bound(data);
    return below != ends_.end() && data < below->second;
  }

 private:
  PinnedAllocator() {
    // A DataLoader forks its workers while another's pinning thread may hold the lock.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().ends_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const void*, const void*, std::greater<>> ends_;  // By start, the highest first.
};

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) { return PinnedAllocator::instance().contains(data); }

}  // namespace foothill::npu
