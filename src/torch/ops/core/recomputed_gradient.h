// The gradient of a composed operator that a graph must keep whole. Its parts, in a graph, would
// lose the operator's checks of values and be taken for the program's own calls. So the graph calls
// the operator, and its backward pass a second one, which computes the parts again under autograd.

#pragma once

#include "torch/ops/core/definition.h"

namespace foothill::npu {

/// The second operator's schema. It takes the positions of some results, their gradients, a flag
/// for each tensor among the arguments, and the arguments. It returns the gradients of the flagged.
c10::FunctionSchema recomputing_schema(const c10::FunctionSchema& forward);

/// Its kernel.
void recompute_gradients(const Definition& forward, const c10::FunctionSchema& schema,
                         Stack& stack);

/// Calls `forward`, and records `backward`, the second operator, for its results. `statistics` are
/// the positions of those that have no gradient. `op` must last.
void call_with_recomputed_gradient(const char* op, const c10::OperatorHandle& forward,
                                   const c10::OperatorHandle& backward,
                                   const std::vector<int>& statistics, torch::jit::Stack& stack);

}  // namespace foothill::npu
