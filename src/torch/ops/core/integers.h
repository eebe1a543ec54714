// Tensors of indices and counts, and the lists that loops read them into.

#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "torch/device/memory/output_data.h"

namespace foothill::npu {

using Integers = std::vector<std::int64_t>;

/// The elements of an int32 or int64 tensor, in their logical order.
inline Integers integers_of(const at::Tensor& tensor) {
  // Operators that autograd follows run before lazy views are resolved.
  const bool is_lazy = tensor.is_neg() || tensor._is_zerotensor();
  const at::Tensor dense = (is_lazy ? tensor.clone() : tensor).contiguous();
  const auto widened = [&](const auto* first) { return Integers(first, first + dense.numel()); };
  return dense.scalar_type() == at::kInt ? widened(dense.const_data_ptr<std::int32_t>())
                                         : widened(dense.const_data_ptr<std::int64_t>());
}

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

/// Throws unless every value is from `least` to `most`.
inline void check_range(const char* op, const char* argument, const Integers& values,
                        std::int64_t least, std::int64_t most) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    TORCH_CHECK(values[i] >= least && values[i] <= most, op, ": ", argument, " must be from ",
                least, " to ", most, ", but got ", values[i], " at position ", i);
  }
}

}  // namespace foothill::npu
