#pragma once

#include <pybind11/pybind11.h>

namespace foothill::npu {

/// Adds FOOTHILL_CHECKS, and sends the hazards of operators to Python.
void bind_hazards(pybind11::module_& module);

}  // namespace foothill::npu
