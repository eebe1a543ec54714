// A program's records and waits. They take effect when the stream gets to them, or join a capture.

#pragma once

#include <memory>

#include "torch/device/runtime/event.h"

namespace foothill::npu {

void record_event(const std::shared_ptr<Event>& event, c10::Stream stream);
void wait_event(const std::shared_ptr<Event>& event, c10::Stream stream);

}  // namespace foothill::npu
