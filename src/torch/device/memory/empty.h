#pragma once

#include <ATen/core/Tensor.h>

namespace foothill::npu {

/// An uninitialised contiguous tensor on an npu, made without the dispatcher.
at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                         c10::Device device);

}  // namespace foothill::npu
