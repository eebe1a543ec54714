#pragma once

#include <ATen/core/Tensor.h>

namespace foothill::npu {

/// `contiguous()` for a CPU tensor, and faster than PyTorch's where that transposes.
at::Tensor row_major_copy(const at::Tensor& tensor);

}  // namespace foothill::npu
