#include "bindings/interrupt.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <optional>

#include "torch/device/runtime/interrupt.h"

namespace foothill::npu {
namespace {

void run_signal_handlers() {
  // Only the main thread runs handlers, and another that took the GIL at exit would abort.
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void run_without_gil(const std::function<void()>& wait) {
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  wait();
}

}  // namespace

void bind_interrupt() { set_interpreter({run_signal_handlers, run_without_gil}); }

}  // namespace foothill::npu
