#pragma once

#include "torch/ops/core/definition.h"

namespace foothill::npu {

/// The kernel for autograd of an operator with a Backward, for a call that wants a gradient.
class BackwardRecorder {
 public:
  /// Both must last.
  BackwardRecorder(const Signature& forward, const Backward& backward);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const;

 private:
  const Signature& forward_;
  const Backward& backward_;
  std::vector<int> inputs_;
  std::vector<int> non_differentiable_;
  /// For each of `bind`: the backward operator's argument, and where it comes from.
  std::vector<std::pair<std::string, std::string>> bindings_;
};

}  // namespace foothill::npu
