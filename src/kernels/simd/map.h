// Elementwise functions of several arrays of one float type.

#pragma once

#include "kernels/simd/elements.h"

namespace foothill::FOOTHILL_TARGET {

template <class T, int kCount>
struct Several {
  T at[kCount];
};
template <int kCount>
using Inputs = Several<const void*, kCount>;
template <int kCount>
using Outputs = Several<void*, kCount>;
template <int kCount>
using Values = Several<Floats, kCount>;

/// Rounds to bfloat16, which ends up in the high half of each lane.
FOOTHILL_INLINE Words round_high_halves(Floats x) {
  const auto word = as<Words>(x);
  return is_nan(x) ? splat(0x7FC00000U) : word + 0x7FFF + (word >> 16 & 1);
}

/// Fills the outputs with `function` of the inputs, element by element.
template <DType kType, int kIn, int kOut, class Function>
[[gnu::flatten]] FOOTHILL_INLINE void map(Inputs<kIn> in, Outputs<kOut> out, std::int64_t length,
                                          const Function& function) {
  std::int64_t done = 0;
  if constexpr (kType == DType::kBFloat16) {
    // The even and the odd elements widen within their lanes, so no lane is moved.
    constexpr std::uint32_t kHigh = 0xFFFF0000;
    for (; done + 2 * kLanes <= length; done += 2 * kLanes) {
      Values<kIn> even;
      Values<kIn> odd;
      FOOTHILL_UNROLL
      for (int j = 0; j < kIn; ++j) {
        const auto pairs = load<Words>(static_cast<const std::uint16_t*>(in.at[j]) + done);
        even.at[j] = as<Floats>(pairs << 16);
        odd.at[j] = as<Floats>(pairs & kHigh);
      }
      const Values<kOut> low = function(even.at);
      const Values<kOut> high = function(odd.at);
      FOOTHILL_UNROLL
      for (int j = 0; j < kOut; ++j) {
        store(static_cast<std::uint16_t*>(out.at[j]) + done,
              round_high_halves(low.at[j]) >> 16 | (round_high_halves(high.at[j]) & kHigh));
      }
    }
  }
  for_each_vector(length - done, [&](std::int64_t i, auto count) {
    Values<kIn> x;
    FOOTHILL_UNROLL
    for (int j = 0; j < kIn; ++j) x.at[j] = load_floats<kType>(in.at[j], done + i, count);
    const Values<kOut> y = function(x.at);
    FOOTHILL_UNROLL
    for (int j = 0; j < kOut; ++j) store_floats<kType>(out.at[j], done + i, count, y.at[j]);
  });
}

}  // namespace foothill::FOOTHILL_TARGET
