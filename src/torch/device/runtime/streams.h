// Work runs at once on the calling thread, so a missing wait changes no result. But streams keep
// the order that a chip would keep, with vector clocks, to tell when a tensor is used too early.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace foothill::npu {

/// This thread's current stream on `device`.
c10::Stream current_stream(std::optional<c10::Device> device = std::nullopt);
void set_current_stream(c10::Stream stream);

/// Streams that a chip would not tell apart share a lane.
std::size_t lane_of(c10::Stream stream);

/// The work that a stream has been given so far, with all that it has waited for.
class StreamMark {
 public:
  explicit StreamMark(c10::Stream stream);

  /// What `waiter` is given from now on comes after that work.
  void block(c10::Stream waiter) const;
  /// The host waits for that work, so whatever comes next on any stream comes after it.
  void synchronize() const;

 private:
  std::vector<std::uint64_t> times_;
};

void synchronize_stream(c10::Stream stream);
void synchronize_device(c10::DeviceIndex device);
void synchronize_all_devices();

/// The latest writes to one storage.
class WriteLog {
 public:
  /// The bytes from a view's first to its last.
  struct Extent {
    std::int64_t first;
    std::int64_t last;
    bool is_dense;
  };

  /// The write that fills a new storage. No other thread can know it yet, so this takes no lock.
  void begin(c10::StreamId stream);
  void add(c10::Stream stream, const Extent& extent);
  void clear();
  /// The stream of a write to `extent` that a chip may not have finished when `user` gets to it.
  std::optional<c10::StreamId> unfinished(c10::Stream user, const Extent& extent);

 private:
  struct Write {
    c10::StreamId stream;
    std::uint64_t time;
    Extent extent;
  };

  std::atomic_flag busy_;
  c10::SmallVector<Write, 1> writes_;
};

/// Notes that the current stream writes a tensor, or fills a new storage, if that is an npu's.
void note_write(const at::Tensor& tensor);
void note_write(const c10::Storage& storage);

/// While one lives, this thread's calls report no race, and what they write is not noted.
class UncheckedOrder {
 public:
  UncheckedOrder();
  ~UncheckedOrder();
  UncheckedOrder(const UncheckedOrder&) = delete;
  UncheckedOrder& operator=(const UncheckedOrder&) = delete;
};

/// A call reports one race at most, however many of its tensors have one.
void begin_call();

/// Reports a hazard if another stream wrote `tensor`, and nothing makes the current one wait.
void check_order(std::string_view op, const at::Tensor& tensor);
/// Begins a call, and checks all its tensors.
void check_order(std::string_view op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace foothill::npu
