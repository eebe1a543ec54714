#pragma once

#include <pybind11/pybind11.h>

namespace foothill::npu {

/// How a launch of the kernel language reaches the memory of npu tensors.
void bind_kernel_arguments(pybind11::module_& module);

}  // namespace foothill::npu
