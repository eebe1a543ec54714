#pragma once

#include <memory>

#include "torch/ops/core/definition.h"

namespace foothill::npu {

/// The kernel for autograd of an operator with a Backward, for a call that wants a gradient.
class BackwardRecorder {
 public:
  /// Both must last.
  BackwardRecorder(const Signature& forward, const Backward& backward);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const;

 private:
  class Plan;
  std::shared_ptr<Plan> plan_;
};

}  // namespace foothill::npu
