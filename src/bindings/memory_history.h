#pragma once

#include <pybind11/pybind11.h>

namespace foothill::npu {

/// The record of which Python line allocated each tensor, for memory snapshots.
void bind_memory_history(pybind11::module_& module);

}  // namespace foothill::npu
