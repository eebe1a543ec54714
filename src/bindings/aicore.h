#pragma once

#include <pybind11/pybind11.h>

namespace foothill::aicore {

/// Adds the submodule `aicore`.
void bind_aicore(pybind11::module_& parent);

}  // namespace foothill::aicore
