// Tensors of indices and counts, and the lists that loops read them into.

#pragma once

#include <algorithm>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Writes the first elements of a dense int32 or int64 tensor.
inline void write_integers(const Integers& values, const Tensor& out) {
  TORCH_INTERNAL_ASSERT(std::ssize(values) <= out.numel());
  if (out.scalar_type() == at::kInt) {
    std::ranges::copy(values, output_data<std::int32_t>(out));
  } else {
    std::ranges::copy(values, output_data<std::int64_t>(out));
  }
}

/// A new int64 vector on the device of `like`.
inline Tensor tensor_of(const Integers& values, const Tensor& like) {
  Tensor tensor = like.new_empty({std::ssize(values)}, at::kLong);
  write_integers(values, tensor);
  return tensor;
}

}  // namespace foothill::npu
