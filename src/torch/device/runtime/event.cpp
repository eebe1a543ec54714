#include "torch/device/runtime/event.h"

#include <utility>

#include "torch/device/runtime/backlog.h"
#include "torch/device/graph/capture.h"

namespace foothill::npu {

void Event::record(c10::Stream stream) {
  {
    const std::scoped_lock lock(mutex_);
    is_awaited_ = false;
    is_captured_ = is_captured(stream) && !is_external_;
    if (is_capturing()) mark_.emplace(stream);
  }
  if (is_capturing()) return is_external_ ? record_node(EventRecord{shared_from_this()}) : fire({});
  submit(stream, [event = shared_from_this(), stream](InFlight& in_flight) {
    in_flight.wait_for_all();
    event->fire(stream);
    return true;
  });
}

void Event::wait(c10::Stream stream) {
  {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(!is_external_ || !std::exchange(is_awaited_, true),
                "ExternalEvent.wait: one record serves one wait, but the event has been waited ",
                "for since its last record");
    if (is_capturing() && mark_) mark_->block(stream);
    if (is_capturing() && is_captured_) join_capture(stream);
  }
  if (!is_capturing()) {
    submit(stream, [event = shared_from_this(), stream](InFlight&) { return event->pass(stream); });
  } else if (is_external_) {
    record_node(EventWait{shared_from_this()});
  }
}

void Event::synchronize() {
  wait_on_host([this] { return query(); });
  throw_backlog_error();
}

bool Event::query() {
  const std::scoped_lock lock(mutex_);
  // A program that is told that work has finished may rely on it.
  if (is_set_ && mark_) mark_->synchronize();
  return is_set_;
}

Event::Clock::time_point Event::time() {
  synchronize();
  const std::scoped_lock lock(mutex_);
  return time_;
}

void Event::fire(std::optional<c10::Stream> stream) {
  const std::scoped_lock lock(mutex_);
  is_set_ = true;
  time_ = Clock::now();
  if (stream) mark_.emplace(*stream);
  note_progress();
}

bool Event::pass(c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (!is_set_) return false;
  is_set_ = !is_external_;
  if (mark_) mark_->block(stream);
  return true;
}

}  // namespace foothill::npu
