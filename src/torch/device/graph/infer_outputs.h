#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace foothill::npu {

/// Calls an operator for its checks and for the shapes of its results, as the host does when it
/// only records a kernel. It fails for no tensor's values, and writes to no storage but those for
/// which `is_scratch` holds. The results' values mean nothing.
void infer_outputs(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                   c10::function_ref<bool(const c10::Storage&)> is_scratch);

}  // namespace foothill::npu
