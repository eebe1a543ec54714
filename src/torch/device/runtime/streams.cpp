#include "torch/device/runtime/streams.h"

#include <algorithm>
#include <array>
#include <limits>
#include <mutex>
#include <string>
#include <thread>

#include "chip/machine.h"
#include "torch/device/runtime/backlog.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/storage.h"
#include "torch/device/runtime/ivalues.h"
#include "torch/device/runtime/runtime.h"

namespace foothill::npu {
namespace {

using Extent = WriteLog::Extent;
using Time = std::uint64_t;

/// Upstream hands out a device's streams in turn from a pool of this many, so only that many are
/// truly apart. A lane is one of them, or the default stream.
constexpr std::size_t kPool = 32;
constexpr std::size_t kLanesPerDevice = 1 + kPool;
constexpr std::size_t kMaxLanes = kLanesPerDevice * kMaxDevices;

std::size_t lane_at(c10::DeviceIndex device, c10::StreamId stream) {
  const std::size_t place = stream == 0 ? 0 : 1 + static_cast<std::size_t>(stream - 1) % kPool;
  return static_cast<std::size_t>(device) * kLanesPerDevice + place;
}

thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
thread_local bool call_has_raced = false;
thread_local bool is_unchecked = false;
/// Until some thread leaves the default stream, there is no order to check.
std::atomic<bool> streams_used = false;

bool has_used_streams() { return streams_used.load(std::memory_order_relaxed); }

/// Moves on at each mark, so that later writes have a later time.
std::atomic<Time> now = 1;
/// For each lane, the time up to which the host has waited for it.
std::array<std::atomic<Time>, kMaxLanes> finished{};

/// For each lane, the time up to which it has waited for each other. Empty if it never has.
struct Waits {
  std::mutex mutex;
  std::array<std::vector<Time>, kMaxLanes> of_lane;
};

Waits& waits() {
  static Waits& instance = *new Waits;  // Operators may run after every static is gone.
  return instance;
}

void finish(std::size_t lane, Time time) {
  Time known = finished[lane];
  while (known < time && !finished[lane].compare_exchange_weak(known, time)) {
  }
}

bool has_waited(std::size_t waiter, std::size_t lane, Time time) {
  if (waiter == lane || time <= finished[lane]) return true;
  const std::scoped_lock lock(waits().mutex);
  const std::vector<Time>& times = waits().of_lane[waiter];
  return !times.empty() && time <= times[lane];
}

void synchronize_lane(std::size_t lane) {
  finish(lane, now++);
  if (!has_used_streams()) return;
  const std::scoped_lock lock(waits().mutex);
  std::size_t other = 0;
  for (const Time time : waits().of_lane[lane]) finish(other++, time);
}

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

Extent extent_of(const at::Tensor& tensor) {
  const auto size = static_cast<std::int64_t>(tensor.itemsize());
  const std::int64_t first = tensor.storage_offset() * size;
  if (tensor.is_non_overlapping_and_dense())
    return {first, first + tensor.numel() * size - 1, true};
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return {first, first + elements * size - 1, false};
}

/// Null unless the tensor is a plain view of some bytes of an npu.
WriteLog* log_of(const at::Tensor& tensor) {
  WriteLog* log = write_log(tensor.unsafeGetTensorImpl()->unsafe_storage());
  return log != nullptr && !tensor.is_nested() && tensor.numel() > 0 ? log : nullptr;
}

c10::Stream stream_on(c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, device, current_streams[device.index()]);
}

std::string described(c10::StreamId stream) {
  return stream == 0 ? "the default stream" : c10::str("stream ", stream);
}

}  // namespace

c10::Stream current_stream(std::optional<c10::Device> device) { return stream_on(resolve(device)); }

void set_current_stream(c10::Stream stream) {
  current_streams[resolve(stream.device()).index()] = stream.id();
  if (stream.id() != 0) streams_used = true;
}

std::size_t lane_of(c10::Stream stream) {
  return lane_at(resolve(stream.device()).index(), stream.id());
}

StreamMark::StreamMark(c10::Stream stream) {
  const std::size_t lane = lane_of(stream);
  const std::scoped_lock lock(waits().mutex);
  times_ = waits().of_lane[lane];
  times_.resize(kLanesPerDevice * device_count());
  times_[lane] = now++;
}

void StreamMark::block(c10::Stream waiter) const {
  const std::size_t lane = lane_of(waiter);
  const std::scoped_lock lock(waits().mutex);
  std::vector<Time>& times = waits().of_lane[lane];
  times.resize(times_.size());
  std::ranges::transform(times, times_, times.begin(), std::ranges::max);
}

void StreamMark::synchronize() const {
  for (std::size_t lane = 0; lane < times_.size(); ++lane) finish(lane, times_[lane]);
}

void synchronize_stream(c10::Stream stream) {
  const std::size_t lane = lane_of(stream);
  if (stream.id() != 0) streams_used = true;  // It may have waited for others without any work.
  synchronize_lane(lane);
}

void synchronize_device(c10::DeviceIndex device) {
  const std::size_t first = lane_at(resolve(c10::Device(kNpu, device)).index(), 0);
  const std::size_t lanes = has_used_streams() ? kLanesPerDevice : 1;
  for (std::size_t lane = first; lane < first + lanes; ++lane) synchronize_lane(lane);
}

void synchronize_all_devices() {
  for (int device = 0; device < device_count(); ++device) {
    synchronize_device(static_cast<c10::DeviceIndex>(device));
  }
}

void WriteLog::begin(c10::StreamId stream) {
  constexpr Extent kWhole{0, std::numeric_limits<std::int64_t>::max(), true};
  writes_.push_back({stream, now.load(std::memory_order_relaxed), kWhole});
}

void WriteLog::add(c10::Stream stream, const Extent& extent) {
  constexpr std::size_t kMaxWrites = 8;
  const auto is_overwritten = [&](const Write& write) {
    return holds(extent, write.extent.first) && holds(extent, write.extent.last);
  };
  const SpinLock lock(busy_);
  writes_.erase(std::ranges::remove_if(writes_, is_overwritten).begin(), writes_.end());
  if (writes_.size() == kMaxWrites) writes_.erase(writes_.begin());
  writes_.push_back({stream.id(), now.load(std::memory_order_relaxed), extent});
}

void WriteLog::clear() {
  const SpinLock lock(busy_);
  writes_.clear();
}

std::optional<c10::StreamId> WriteLog::unfinished(c10::Stream user, const Extent& extent) {
  const c10::DeviceIndex device = user.device_index();
  const SpinLock lock(busy_);
  for (const Write& write : writes_) {
    if (write.stream != user.id() && surely_overlap(write.extent, extent) &&
        !has_waited(lane_at(device, user.id()), lane_at(device, write.stream), write.time)) {
      return write.stream;
    }
  }
  return std::nullopt;
}

void note_write(const at::Tensor& tensor) {
  if (has_used_streams() && is_unchecked) return;
  if (WriteLog* log = log_of(tensor)) log->add(stream_on(tensor.device()), extent_of(tensor));
}

void note_write(const c10::Storage& storage) {
  if (WriteLog* log = write_log(storage)) {
    log->begin(has_used_streams() ? stream_on(storage.device()).id() : 0);
  }
}

UncheckedOrder::UncheckedOrder() { is_unchecked = true; }

UncheckedOrder::~UncheckedOrder() { is_unchecked = false; }

void begin_call() {
  if (has_used_streams() && CompositeScope::current() == nullptr) call_has_raced = false;
}

void check_order(std::string_view op, const at::Tensor& tensor) {
  if (!has_used_streams() || call_has_raced || is_unchecked) return;
  WriteLog* log = log_of(tensor);
  if (log == nullptr) return;
  if (has_backlog()) wait_for_turn(tensor.device().index());
  const c10::Stream user = stream_on(tensor.device());
  const std::optional<c10::StreamId> writer = log->unfinished(user, extent_of(tensor));
  if (!writer) return;
  call_has_raced = true;
  report({"stream", CompositeScope::current() != nullptr ? CompositeScope::current() : op,
          c10::str("a tensor written on ", described(*writer), " is used on ", described(user.id()),
                   " with no wait between, so a chip may not have finished writing it"),
          "Call wait_stream or wait_event on the stream that uses it, or synchronize first."});
}

void check_order(std::string_view op, c10::ArrayRef<c10::IValue> arguments) {
  if (!has_used_streams()) return;
  begin_call();
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { check_order(op, tensor); });
  }
}

}  // namespace foothill::npu
