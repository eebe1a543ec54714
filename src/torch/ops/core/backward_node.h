// A node of autograd's graph, without autograd's slow headers.

#pragma once

#include <ATen/core/stack.h>

#include <functional>

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Gives a gradient, or an undefined tensor, for each input, from those of the outputs, of which at
/// least one is defined. Compiled autograd takes it to depend on `saved` and the operator alone.
using BackwardFunction = std::function<Tensors(const Tensors& gradients, torch::jit::Stack saved)>;

/// Records that `op`, a name that lasts, computed `outputs` from `inputs`. Any tensor may be
/// undefined. Unless autograd can follow `backward` in turn, a second derivative raises.
void attach_backward(const char* op, c10::ArrayRef<Tensor> outputs, c10::ArrayRef<Tensor> inputs,
                     torch::jit::Stack saved, BackwardFunction backward, bool twice = false);

}  // namespace foothill::npu
