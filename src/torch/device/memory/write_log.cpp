#include "torch/device/memory/write_log.h"

#include <algorithm>
#include <limits>
#include <thread>

namespace foothill::npu {
namespace {

using Extent = WriteLog::Extent;

/// Held for a few instructions at each write, where a mutex would cost more than the rest.
class SpinLock {
 public:
  explicit SpinLock(std::atomic_flag& busy) : busy_(busy) {
    while (busy_.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
  }
  ~SpinLock() { busy_.clear(std::memory_order_release); }
  SpinLock(const SpinLock&) = delete;
  SpinLock& operator=(const SpinLock&) = delete;

 private:
  std::atomic_flag& busy_;
};

bool holds(const Extent& extent, std::int64_t byte) {
  return byte == extent.first || byte == extent.last ||
         (extent.is_dense && extent.first < byte && byte < extent.last);
}

/// Views with gaps may interleave without a byte in common, as two sets of columns do.
bool surely_overlap(const Extent& a, const Extent& b) {
  return holds(a, b.first) || holds(a, b.last) || holds(b, a.first) || holds(b, a.last);
}

}  // namespace

void WriteLog::begin(c10::StreamId stream) {
  constexpr Extent kWhole{0, std::numeric_limits<std::int64_t>::max(), true};
  writes_.push_back({stream, stream_time(), kWhole});
}

void WriteLog::add(c10::Stream stream, const Extent& extent) {
  constexpr std::size_t kMaxWrites = 8;
  const auto is_overwritten = [&](const Write& write) {
    return holds(extent, write.extent.first) && holds(extent, write.extent.last);
  };
  const SpinLock lock(busy_);
  writes_.erase(std::ranges::remove_if(writes_, is_overwritten).begin(), writes_.end());
  if (writes_.size() == kMaxWrites) writes_.erase(writes_.begin());
  writes_.push_back({stream.id(), stream_time(), extent});
}

void WriteLog::clear() {
  const SpinLock lock(busy_);
  writes_.clear();
}

std::optional<c10::StreamId> WriteLog::unfinished(c10::Stream user, const Extent& extent) {
  const SpinLock lock(busy_);
  for (const Write& write : writes_) {
    if (write.stream != user.id() && surely_overlap(write.extent, extent) &&
        !has_waited(user, write.stream, write.time)) {
      return write.stream;
    }
  }
  return std::nullopt;
}

}  // namespace foothill::npu
