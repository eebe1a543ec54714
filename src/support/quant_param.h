// The 64-bit words in which the chip's matmul takes a scale and an offset.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace foothill {

/// Keeps the top 19 bits: the sign, the exponent and 10 bits of the fraction.
inline float truncated_scale(float scale) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(scale) & 0xFFFFE000);
}

/// The nearest such scale, ties to even.
inline float rounded_scale(float scale) {
  const auto word = std::bit_cast<std::uint32_t>(scale);
  return truncated_scale(std::isnan(scale) ? scale
                                           : std::bit_cast<float>(word + 0xFFF + (word >> 13 & 1)));
}

/// The nearest integer of 9 bits, ties to even. NaN becomes 0.
inline float rounded_offset(float offset) {
  return std::isnan(offset) ? 0 : std::nearbyint(std::clamp(offset, -256.0F, 255.0F));
}

/// Bits 13 to 31 hold the truncated scale and bits 37 to 45 the rounded offset. Bit 46 is set.
inline std::int64_t pack_quant_param(float scale, float offset) {
  const std::int64_t field = static_cast<std::int64_t>(rounded_offset(offset)) & 0x1FF;
  return std::int64_t{1} << 46 | field << 37 | std::bit_cast<std::uint32_t>(truncated_scale(scale));
}

/// Programs also build these words by hand, so no other bit is looked at.
inline float quant_param_scale(std::int64_t word) {
  return truncated_scale(std::bit_cast<float>(static_cast<std::uint32_t>(word)));
}

inline float quant_param_offset(std::int64_t word) {
  return static_cast<float>((word >> 37 & 0xFF) - (word >> 37 & 0x100));
}

}  // namespace foothill
