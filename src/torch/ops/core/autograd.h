// What an operator can ask of autograd, or tell it.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Whether autograd is recording and wants this input's gradient. Throws for a forward-mode
/// tangent.
bool wants_gradient(const char* op, const Tensor& input);

/// Throws if autograd wants the gradient of an argument that upstream's formula leaves out, as the
/// code generated from that formula does.
void check_no_gradient(const Call& call, const char* argument, const Tensor& input);

/// Whether AOTAutograd or make_fx is turning this thread's calls into a graph.
bool is_tracing_graph();

/// Reports a hazard of the kind "argument" when a gradient reaches `output`, if that wants one. For
/// calls that are sound on a chip until their backward pass. The texts must last.
void report_in_backward(const Call& call, const Tensor& output, const char* reason,
                        const char* remedy);

}  // namespace foothill::npu
