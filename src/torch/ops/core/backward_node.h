// A node of autograd's graph, without autograd's slow headers.

#pragma once

#include <functional>
#include <optional>

#include "torch/ops/core/call.h"

namespace foothill::npu {

struct BackwardFunction {
  /// Gives a gradient, or an undefined tensor, for each input, from those of the outputs, of which
  /// at least one is defined. It must capture no tensor.
  std::function<Tensors(const Tensors& gradients, const Tensors& saved)> apply;
  /// All that it captures. Compiled autograd reuses a graph when that is the same, and refuses the
  /// node without it.
  std::optional<std::vector<c10::IValue>> captured = std::nullopt;
  /// Autograd can follow it. Otherwise a second derivative raises.
  bool is_differentiable = false;
};

/// Records that `op`, a name that lasts, computed `outputs` from `inputs`. Any tensor may be
/// undefined, and an output that holds integers gets no gradient.
void attach_backward(const char* op, const Tensors& outputs, const Tensors& inputs,
                     const Tensors& saved, BackwardFunction backward);

}  // namespace foothill::npu
