#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace foothill::npu {

/// The elements of an int32 or int64 tensor, in their logical order.
inline std::vector<std::int64_t> integers_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  const auto widened = [&](const auto* first) {
    return std::vector<std::int64_t>(first, first + dense.numel());
  };
  return dense.scalar_type() == at::kInt ? widened(dense.const_data_ptr<std::int32_t>())
                                         : widened(dense.const_data_ptr<std::int64_t>());
}

/// Throws unless every value is from `least` to `most`.
inline void check_range(const char* op, const char* argument,
                        const std::vector<std::int64_t>& values, std::int64_t least,
                        std::int64_t most) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    TORCH_CHECK(values[i] >= least && values[i] <= most, op, ": ", argument, " must be from ",
                least, " to ", most, ", but got ", values[i], " at position ", i);
  }
}

}  // namespace foothill::npu
