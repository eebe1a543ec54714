#pragma once

#include <pybind11/pybind11.h>

namespace foothill::npu {

/// NPUGraph, ExternalEvent, and the launch of a kernel that is written in Python.
void bind_graph(pybind11::module_& module);

}  // namespace foothill::npu
