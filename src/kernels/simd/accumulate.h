#pragma once

#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"

namespace foothill::FOOTHILL_TARGET {

/// Adds up what `step(index, count, sum)` adds to `sum` for each vector of an array. Several sums
/// hide the latency of an addition, and restarting them keeps a long row as accurate as a short
/// one.
template <class Step>
[[gnu::flatten]] FOOTHILL_INLINE double accumulate(std::int64_t length, const Step& step) {
  constexpr std::int64_t kStride = std::int64_t{4} * kLanes;
  constexpr std::int64_t kPiece = 64 * kStride;
  double total = 0;
  for (std::int64_t i = 0; i < length;) {
    const std::int64_t end = length - i < kPiece ? length : i + kPiece;
    Floats sums[4] = {};
    for (; i + kStride <= end; i += kStride) {
      FOOTHILL_UNROLL
      for (std::int64_t j = 0; j < 4; ++j) sums[j] = step(i + j * kLanes, AllLanes{}, sums[j]);
    }
    for_each_vector(end - i,
                    [&](std::int64_t j, auto count) { sums[0] = step(i + j, count, sums[0]); });
    total += reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), kAdd);
    i = end;
  }
  return total;
}

}  // namespace foothill::FOOTHILL_TARGET
