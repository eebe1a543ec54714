#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace foothill::npu {

using UserKernel = std::function<void(const std::vector<at::Tensor>& tensors)>;

/// Runs a kernel that is no operator in its stream's order, or records it in a graph. It may write
/// to any of its tensors.
void launch(const std::string& name, const UserKernel& kernel,
            const std::vector<at::Tensor>& tensors);

}  // namespace foothill::npu
