// What happens where there is no derivative: the forward pass runs, and the backward pass raises.
// A chip would drop the term.

#pragma once

#include <string>

#include "torch/ops/core/definition.h"

namespace foothill::npu {

/// A backward pass through any of `outputs`, towards `inputs` or those of `node`, raises `message`.
/// Outputs may be new or overwritten. Undefined tensors and integers are passed over.
void refuse_gradient(const std::string& message, const std::vector<Tensor>& outputs,
                     const std::vector<Tensor>& inputs,
                     const torch::autograd::Node* node = nullptr);

/// The kernel for autograd of an operator without a derivative.
void run_without_derivative(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);

}  // namespace foothill::npu
