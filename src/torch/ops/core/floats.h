#pragma once

#include <span>

#include "kernels/table.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/tier.h"

namespace foothill::npu {

/// Rounds a value for each element of a dense float tensor into it.
inline void write_floats(std::span<const float> values, const Tensor& out) {
  TORCH_INTERNAL_ASSERT(std::ssize(values) == out.numel());
  kernel_table(current_isa())
      .convert(values.data(), DType::kFloat32, output_data(out), kernel_dtype(out.scalar_type()),
               out.numel());
}

}  // namespace foothill::npu
