#include "bindings/interrupt.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include "torch/device/interrupt.h"

namespace foothill::npu {

void bind_interrupt() {
  set_interrupt_check([] {
    // Only the main thread runs handlers, and another that took the GIL at exit would abort.
    if (gettid() != getpid() || Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  });
}

}  // namespace foothill::npu
