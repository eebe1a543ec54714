#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "torch/device/runtime/streams.h"

namespace foothill::npu {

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
    StreamTime time;
    Extent extent;
  };

  std::atomic_flag busy_;
  c10::SmallVector<Write, 1> writes_;
};

}  // namespace foothill::npu
