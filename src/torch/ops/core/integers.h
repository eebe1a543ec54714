// Tensors of indices and counts, and the lists that loops read them into.

#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Writes the first elements of a dense int32 or int64 tensor.
inline void write_integers(const Integers& values, const at::Tensor& out) {
  TORCH_INTERNAL_ASSERT(std::ssize(values) <= out.numel());
  if (out.scalar_type() == at::kInt) {
    std::ranges::copy(values, output_data<std::int32_t>(out));
  } else {
    std::ranges::copy(values, output_data<std::int64_t>(out));
  }
}

/// A new int64 vector on the device of `like`.
inline at::Tensor tensor_of(const Integers& values, const at::Tensor& like) {
  at::Tensor tensor = like.new_empty({std::ssize(values)}, at::kLong);
  write_integers(values, tensor);
  return tensor;
}

/// TEMPORARY, for operators that are not converted yet.
inline void check_range(const char* op, const char* argument, const Integers& values,
                        std::int64_t least, std::int64_t most) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    TORCH_CHECK(values[i] >= least && values[i] <= most, op, ": ", argument, " must be from ",
                least, " to ", most, ", but got ", values[i], " at position ", i);
  }
}

}  // namespace foothill::npu
