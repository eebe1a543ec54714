#include "bindings/memory_history.h"

#include <bit>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "torch/device/memory/memory_pool.h"

namespace foothill::npu {
namespace {

namespace py = pybind11;

struct Frame {
  std::string filename;
  std::string name;
  int line;
};
using Frames = std::shared_ptr<const std::vector<Frame>>;

struct Event {
  MemoryPool::Block block;
  bool live;
  std::int64_t time_us;
  Frames frames;  ///< Of the allocation, for its release too.
};

struct History {
  std::mutex mutex;  // Never held while waiting for the GIL.
  std::size_t max_events = 0;
  std::deque<Event> events;
  std::unordered_map<std::uintptr_t, Frames> live;
};

History& history() {
  static History& instance = *new History;  // Tensors may outlive every static.
  return instance;
}

Frames python_stack() {
  auto frames = std::make_shared<std::vector<Frame>>();
  if (PyGILState_GetThisThreadState() == nullptr) return frames;
  const py::gil_scoped_acquire gil;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const py::object code = frame.attr("f_code");
    frames->push_back({py::str(code.attr("co_filename")), py::str(code.attr("co_name")),
                       PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()))});
  }
  return frames;
}

template <bool kWithFrames>
void observe(const MemoryPool::Block& block, bool live) {
  Frames frames = live && kWithFrames ? python_stack() : nullptr;
  const auto address = std::bit_cast<std::uintptr_t>(block.data);
  History& log = history();
  const std::scoped_lock lock(log.mutex);
  if (live) {
    log.live[address] = frames;
  } else if (const auto allocation = log.live.extract(address)) {
    frames = allocation.mapped();
  }
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  log.events.push_back({block, live, now / std::chrono::microseconds(1), std::move(frames)});
  if (log.events.size() > log.max_events) log.events.pop_front();
}

void record(bool enabled, bool with_frames, std::size_t max_events) {
  History& log = history();
  const std::scoped_lock lock(log.mutex);
  log.max_events = max_events;
  if (!enabled) log.live.clear();
  while (log.events.size() > max_events) log.events.pop_front();
  const MemoryPool::Observer observer = with_frames ? observe<true> : observe<false>;
  MemoryPool::instance().set_observer(enabled ? observer : nullptr);
}

py::list to_python(const Frames& frames) {
  py::list list;
  if (!frames) return list;
  for (const Frame& frame : *frames) {
    list.append(py::dict(py::arg("filename") = frame.filename, py::arg("name") = frame.name,
                         py::arg("line") = frame.line));
  }
  return list;
}

py::tuple read_history() {
  // Making Python objects can free tensors, which comes back to the lock: copy first.
  std::unique_lock lock(history().mutex);
  const auto events = history().events;
  const auto live = history().live;
  lock.unlock();
  py::list event_list;
  for (const Event& event : events) {
    event_list.append(
        py::make_tuple(int{event.block.device}, std::bit_cast<std::uintptr_t>(event.block.data),
                       event.block.requested, event.live, event.time_us, to_python(event.frames)));
  }
  py::dict frames_by_address;
  for (const auto& [address, frames] : live) {
    frames_by_address[py::int_(address)] = to_python(frames);
  }
  return py::make_tuple(event_list, frames_by_address);
}

}  // namespace

void bind_memory_history(py::module_& module) {
  module.def("record_memory_history", record);
  module.def("memory_history", read_history);
}

}  // namespace foothill::npu
