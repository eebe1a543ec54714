#pragma once

#include <pybind11/pybind11.h>

namespace foothill::npu {

void bind_fused_loop(pybind11::module_& module);

}  // namespace foothill::npu
