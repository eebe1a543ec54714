// The shape of a convolution. Its tensors are contiguous:
//
//   input   [batch][groups][input_channels][axes...]
//   weight  [groups][output_channels][input_channels][axes...]
//   output  [batch][groups][output_channels][axes...]

#pragma once

#include <array>
#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

/// Through tap t, output i meets input `i * stride + t * dilation - padding`, if there is one.
struct ConvolutionAxis {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
};

/// Every size is at least 1.
struct Convolution {
  DType dtype = DType::kFloat32;
  std::int64_t batch = 1;
  std::int64_t groups = 1;
  std::int64_t input_channels = 1;   ///< Of a group.
  std::int64_t output_channels = 1;  ///< Of a group.
  std::array<ConvolutionAxis, 3> axes = {};

  std::int64_t input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  std::int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  std::int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  std::int64_t weights() const { return groups * output_channels * input_channels * taps(); }
};

}  // namespace foothill
