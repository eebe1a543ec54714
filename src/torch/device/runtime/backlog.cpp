#include "torch/device/runtime/backlog.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "torch/device/runtime/capture_mode.h"
#include "torch/device/runtime/runtime.h"
#include "torch/device/runtime/streams.h"

namespace foothill::npu {
namespace {

/// How long the host waits for idle threads, any of which might yet record the event.
constexpr std::chrono::seconds kPatience{30};

struct Backlog {
  explicit Backlog(c10::Stream owner) : stream(owner) {}

  c10::Stream stream;
  std::deque<Task> tasks;
  InFlight in_flight;
  bool is_running = false;
};

/// Tasks run, and are destroyed, outside the lock: both may need the GIL.
struct Backlogs {
  std::mutex mutex;
  std::map<std::size_t, Backlog> by_lane;
  /// The first that nobody has heard of. Events carry its effects to any stream.
  std::exception_ptr error;
};

Backlogs& backlogs() {
  static Backlogs& instance = *new Backlogs;  // Tasks hold tensors, and must not outlive Python.
  return instance;
}

std::atomic<bool> any_backlog = false;
std::atomic<std::uint64_t> progress = 0;
thread_local bool is_in_task = false;
Pause pause_host = nullptr;

bool run_task(const Task& task, InFlight& in_flight, bool is_last) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(is_in_task, true)] { is_in_task = outer; });
  const c10::impl::ExcludeDispatchKeyGuard kernels_only(kAboveKernels);
  if (!task(in_flight)) return false;
  if (is_last) in_flight.wait_for_all();
  return true;
}

/// Runs a backlog until it is blocked or empty. The lock is held before and after.
void advance(Backlog& backlog, std::unique_lock<std::mutex>& lock) {
  backlog.is_running = true;
  for (bool done = true; done && !backlog.tasks.empty();) {
    Task& task = backlog.tasks.front();
    const bool is_last = backlog.tasks.size() == 1;
    std::exception_ptr error;
    lock.unlock();
    try {
      const c10::StreamGuard on_stream(backlog.stream);
      done = run_task(task, backlog.in_flight, is_last);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (done) task = nullptr;
    lock.lock();
    if (done) backlog.tasks.pop_front();
    if (!backlogs().error) std::swap(backlogs().error, error);
  }
  backlog.is_running = false;
}

void forget_finished() {
  std::erase_if(backlogs().by_lane, [](const auto& entry) { return entry.second.tasks.empty(); });
  any_backlog = !backlogs().by_lane.empty() || backlogs().error;
}

bool is_any_running() {
  const std::scoped_lock lock(backlogs().mutex);
  return std::ranges::any_of(backlogs().by_lane,
                             [](const auto& entry) { return entry.second.is_running; });
}

[[noreturn]] void give_up(bool is_alone) {
  std::vector<Backlog> dropped;
  {
    const std::scoped_lock lock(backlogs().mutex);
    for (auto& [lane, backlog] : backlogs().by_lane) {
      if (!backlog.is_running) dropped.push_back(std::exchange(backlog, Backlog(backlog.stream)));
    }
    forget_finished();
  }
  resume_streams();
  TORCH_CHECK(false, "The host waits for a stream that waits for an ExternalEvent, which ",
              is_alone ? "no thread is left to record"
                       : c10::str("no thread has recorded in ", kPatience.count(), " s"),
              ". A chip would hang; here the waiting work has been dropped. Record the event on ",
              "another stream first, or call NPUGraph.update once for each replay of a graph that ",
              "was captured with auto_dispatch_capture");
}

}  // namespace

void submit(c10::Stream stream, Task task) {
  InFlight in_flight;
  if (!is_blocked(stream) && run_task(task, in_flight, /*is_last=*/true)) return resume_streams();
  {
    const std::scoped_lock lock(backlogs().mutex);
    const auto [entry, is_new] = backlogs().by_lane.try_emplace(lane_of(stream), stream);
    if (is_new) std::swap(entry->second.in_flight, in_flight);
    entry->second.tasks.push_back(std::move(task));
    any_backlog = true;
  }
  in_flight.wait_for_all();
  resume_streams();
}

void note_progress() { ++progress; }

void resume_streams() {
  if (is_in_task) return;
  if (any_backlog) {
    std::unique_lock lock(backlogs().mutex);
    // An event that is set meanwhile may free a stream that this pass has already tried.
    for (std::optional<std::uint64_t> seen; std::exchange(seen, progress.load()) != progress;) {
      for (auto& [lane, backlog] : backlogs().by_lane) {
        if (!backlog.is_running) advance(backlog, lock);
      }
    }
    forget_finished();
  }
  intercept_operators(any_backlog);
}

bool has_backlog() { return any_backlog.load(std::memory_order_relaxed); }

bool is_blocked(c10::Stream stream) {
  if (!any_backlog || is_in_task) return false;
  const std::scoped_lock lock(backlogs().mutex);
  const auto found = backlogs().by_lane.find(lane_of(stream));
  return found != backlogs().by_lane.end() && !found->second.tasks.empty();
}

void wait_on_host(c10::function_ref<bool()> is_done) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline;
  for (std::optional<std::uint64_t> seen; !is_done();) {
    const bool is_alone = pause_host == nullptr || !pause_host();
    if (std::exchange(seen, progress.load()) != progress || is_any_running()) {
      deadline = Clock::now() + kPatience;
    } else if ((is_alone || Clock::now() > deadline) && !is_done()) {
      give_up(is_alone);
    }
  }
}

void throw_backlog_error() {
  if (!any_backlog || is_in_task) return;
  std::exception_ptr error;
  {
    const std::scoped_lock lock(backlogs().mutex);
    std::swap(error, backlogs().error);
    forget_finished();
  }
  intercept_operators(any_backlog);
  if (error) std::rethrow_exception(error);
}

void wait_for_backlog(c10::Stream stream) {
  wait_on_host([&] { return !is_blocked(stream); });
  throw_backlog_error();
}

void wait_for_backlogs(c10::DeviceIndex device) {
  if (!any_backlog) return;
  const c10::Device wanted = resolve(c10::Device(kNpu, device));
  std::vector<c10::Stream> streams;
  {
    const std::scoped_lock lock(backlogs().mutex);
    for (const auto& [lane, backlog] : backlogs().by_lane) {
      if (backlog.stream.device() == wanted) streams.push_back(backlog.stream);
    }
  }
  for (const c10::Stream stream : streams) wait_for_backlog(stream);
  throw_backlog_error();
}

void wait_for_turn(c10::DeviceIndex device) {
  if (!is_capturing()) wait_for_backlog(current_stream(c10::Device(kNpu, device)));
}

void begin_work(c10::DeviceIndex device) {
  require_running(device);
  if (has_backlog()) wait_for_turn(device);
}

void set_pause(Pause pause) { pause_host = pause; }

}  // namespace foothill::npu
