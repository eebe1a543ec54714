#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "foothill/matrix.h"

namespace foothill {

inline constexpr std::size_t kMaxRank = 8;

using Sizes = std::span<const std::int64_t>;

struct StridedArray {
  const void* data;
  DType dtype;  ///< A float type, or int8 for truth values.
  int bytes;    ///< Of an element.
  /// In elements. An input's may be 0, to broadcast it, or negative.
  std::array<std::int64_t, kMaxRank> strides;
};

inline StridedArray dense_array(const void* data, DType dtype, Sizes sizes) {
  StridedArray array{data, dtype, bits(dtype) / 8, {}};
  std::int64_t stride = 1;
  for (std::size_t dim = sizes.size(); dim-- > 0; stride *= sizes[dim]) array.strides[dim] = stride;
  return array;
}

/// One value for every element. It must outlive the array.
inline StridedArray constant_array(const float* value) { return {value, DType::kFloat32, 4, {}}; }

}  // namespace foothill
