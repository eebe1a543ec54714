// From the largest magnitude in a block to its scale.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/quantize/codes.h"

namespace foothill {

/// A block of zeros has a scale of 0, and its codes must be 0 and not 0 / 0.
inline float divisor_for(float scale) { return scale == 0 ? 1 : scale; }

inline constexpr int kE8M0Bias = 127;
inline constexpr std::uint8_t kE8M0Nan = 255;

/// The OCP Microscaling rule, as E8M0: 2^(floor(log2(magnitude)) - the code's top exponent). The
/// largest elements of a block may then saturate.
inline std::uint8_t mx_scale(float magnitude, Code code) {
  if (!std::isfinite(magnitude)) return kE8M0Nan;
  const int biased = std::bit_cast<std::int32_t>(magnitude) >> 23;
  return static_cast<std::uint8_t>(std::max(biased - traits(code).top_exponent, 0));
}

/// The least power of two, as E8M0, that brings `magnitude` within `largest`, which exceeds 2.
inline std::uint8_t mx_covering_scale(float magnitude, float largest) {
  if (!std::isfinite(magnitude)) return kE8M0Nan;
  // In float64 the quotient is never subnormal, and rounds to a power of two only if it is one.
  const auto ratio = std::bit_cast<std::int64_t>(double{magnitude} / largest);
  const std::int64_t exponent = ((ratio + (std::int64_t{1} << 52) - 1) >> 52) - 1023;
  return static_cast<std::uint8_t>(std::max<std::int64_t>(exponent + kE8M0Bias, 0));
}

/// One over an E8M0 scale, which is exact.
inline float mx_reciprocal(std::uint8_t scale) {
  if (scale == kE8M0Nan) return std::numeric_limits<float>::quiet_NaN();
  return scale == 2 * kE8M0Bias ? 0x1p-127F : std::bit_cast<float>((2 * kE8M0Bias - scale) << 23);
}

}  // namespace foothill
