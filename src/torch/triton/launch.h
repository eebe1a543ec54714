// A Triton kernel's launch, as an operator of the npu.

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "triton/kernel.h"

namespace foothill::npu {

/// Runs in its stream's order, or is recorded in a graph. `tensors` holds one for each argument
/// that is a tensor. `report` is given what the checker finds, whenever the kernel runs, and may
/// throw.
struct TritonLaunch {
  std::shared_ptr<const triton::Kernel> kernel;
  triton::Grid grid;
  std::vector<triton::Argument> arguments;
  void (*report)(const triton::Kernel& kernel, const triton::Finding& finding);
};

void launch_triton(TritonLaunch launch, const std::vector<at::Tensor>& tensors);

}  // namespace foothill::npu
