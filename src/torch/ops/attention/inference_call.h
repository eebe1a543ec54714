// One call of an inference operator: from its lengths, pages, scales and masks to the kernel.

#pragma once

#include <cstdint>

#include "torch/ops/attention/inference_operands.h"

namespace foothill::npu::attention::inference {

/// Checks the options, and gives the output and its log-sum-exp. `mode` is a checked SparseMode.
Results infer(const Operands& in, const Arguments& arguments, std::int64_t mode);

}  // namespace foothill::npu::attention::inference
