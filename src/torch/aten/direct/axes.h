// Arguments that name dimensions. Each gives nothing for what PyTorch would refuse, or a scalar.

#pragma once

#include <ATen/core/Tensor.h>

#include <bitset>
#include <optional>

#include "kernels/elementwise/strided_array.h"

namespace foothill::npu::direct {

using Axes = std::bitset<kMaxRank>;

inline std::optional<std::int64_t> axis_of(const at::Tensor& tensor, std::int64_t dim) {
  if (dim < -tensor.dim() || dim >= tensor.dim()) return std::nullopt;
  return dim < 0 ? dim + tensor.dim() : dim;
}

inline std::optional<Axes> axes_of(const at::Tensor& tensor, c10::IntArrayRef dims) {
  Axes axes;
  for (const std::int64_t dim : dims) {
    const std::optional<std::int64_t> axis = axis_of(tensor, dim);
    if (!axis || axes.test(*axis)) return std::nullopt;
    axes.set(*axis);
  }
  return axes;
}

}  // namespace foothill::npu::direct
