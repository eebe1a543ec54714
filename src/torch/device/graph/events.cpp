#include "torch/device/graph/events.h"

#include "torch/device/graph/capture.h"
#include "torch/device/runtime/backlog.h"

namespace foothill::npu {

void record_event(const std::shared_ptr<Event>& event, c10::Stream stream) {
  event->begin_record(stream, is_captured(stream));
  if (is_capturing())
    return event->is_external() ? record_node(EventRecord{event}) : event->fire({});
  submit(stream, [event, stream](InFlight& in_flight) {
    in_flight.wait_for_all();
    event->fire(stream);
    return true;
  });
}

void wait_event(const std::shared_ptr<Event>& event, c10::Stream stream) {
  const bool follows_capture = event->begin_wait(stream);
  if (!is_capturing()) {
    return submit(stream, [event, stream](InFlight&) { return event->pass(stream); });
  }
  if (follows_capture) join_capture(stream);
  if (event->is_external()) record_node(EventWait{event});
}

}  // namespace foothill::npu
