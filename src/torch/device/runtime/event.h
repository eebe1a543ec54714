#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <mutex>
#include <optional>

#include "torch/device/runtime/streams.h"

namespace foothill::npu {

/// One record of an ordinary event, or an ExternalEvent. The latter is a flag that each record sets
/// and each wait clears, so it may be waited for first.
class Event {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Event(bool is_external) : is_external_(is_external) {}

  bool is_external() const { return is_external_; }

  /// The host's part of a record and of a wait: see graph/events.h.
  void begin_record(c10::Stream stream, bool is_captured);
  /// Returns whether the last record was on a stream that is being captured.
  bool begin_wait(c10::Stream stream);

  void synchronize();
  bool query();
  Clock::time_point time();

  /// The stream has got to a record. Without a stream, the host sets the flag.
  void fire(std::optional<c10::Stream> stream);
  /// The stream has got to a wait. False if it must stay there.
  bool pass(c10::Stream stream);

 private:
  const bool is_external_;
  std::mutex mutex_;
  bool is_set_ = false;
  bool is_awaited_ = false;
  bool is_captured_ = false;
  std::optional<StreamMark> mark_;
  Clock::time_point time_;
};

}  // namespace foothill::npu
