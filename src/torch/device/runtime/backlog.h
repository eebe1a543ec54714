// Work runs at once, unless its stream waits for an ExternalEvent. It then joins the stream's
// backlog, and runs on the thread that records the event.

#pragma once

#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <functional>

#include "torch/device/runtime/in_flight.h"

namespace foothill::npu {

/// Returns false at an event that is not set, and is called again later to go on from there.
using Task = std::function<bool(InFlight& in_flight)>;

/// Runs `task` after the stream's backlog, and then whatever it has unblocked.
void submit(c10::Stream stream, Task task);

/// Tells that an event has been set, or that a thread is on its way to setting one.
void note_progress();
/// Runs what is no longer blocked.
void resume_streams();

/// Whether any stream has tasks, or one has failed and nobody has heard of it.
bool has_backlog();
bool is_blocked(c10::Stream stream);

/// Blocks until `is_done`. If that cannot come about, drops every backlog and throws.
void wait_on_host(c10::function_ref<bool()> is_done);
/// Throws, once, the error of a task that ran later than its call. The two waits below do too.
void throw_backlog_error();
void wait_for_backlog(c10::Stream stream);
void wait_for_backlogs(c10::DeviceIndex device);

/// For work that was not put off, as another thread's is not: waits for the current stream.
void wait_for_turn(c10::DeviceIndex device);

/// What comes before any use of a device: require_running(), and then wait_for_turn().
void begin_work(c10::DeviceIndex device);

/// Sleeps briefly while Python's other threads and its signal handlers run. False if there are no
/// other threads.
using Pause = bool (*)();
void set_pause(Pause pause);

}  // namespace foothill::npu
