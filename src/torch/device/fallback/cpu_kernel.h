#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

namespace foothill::npu {

/// Whether a chip gives the operator new results that are row-major.
bool is_row_major(const c10::OperatorHandle& op);

/// Runs the CPU kernel on a stack that holds only its arguments, which are dense CPU tensors, and
/// gives results as a chip would allocate them. See chip/operator_results.h. Returns whether the
/// CPU would have given one of them other strides.
bool call_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace foothill::npu
