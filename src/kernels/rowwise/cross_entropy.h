// The cross entropy of dense rows of logits. Callers have checked the targets.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// A row's loss is `-(of_target * log_prob[target] + sum(of_classes * log_prob))`.
struct CrossEntropy {
  Matrix x;
  const std::int64_t* targets;
  const float* of_targets;            ///< For each row.
  const float* of_classes = nullptr;  ///< For each column. Optional.
};

/// `log_prob` is like `x`. The losses are of its values before they are rounded.
void cross_entropy(const CrossEntropy& loss, void* log_prob, float* losses, const Context& context);

/// The gradient of the sum of the losses, which must have no `of_classes`. `x` holds the logits or,
/// if `is_log_prob`, their log-softmax. `dx` is like `x`.
void cross_entropy_backward(const CrossEntropy& loss, bool is_log_prob, void* dx,
                            const Context& context);

}  // namespace foothill
