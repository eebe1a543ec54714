#pragma once

#include "torch/device/fallback/fallback.h"

namespace foothill::npu {

/// A boxed kernel, for CPU kernels that keep sums or coordinates in half precision, where a sum
/// over the batch soon stops growing. The chip keeps them in float32.
void run_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace foothill::npu
