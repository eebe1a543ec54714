// The vectorised steps of finding a row's highest values. As in PyTorch's sort, NaN is above all.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

/// A multiple of every target's lanes.
inline constexpr std::int64_t kGroupStep = 16;
/// The most values that `order` takes.
inline constexpr std::int64_t kMaxOrdered = 128;

struct RankingTable {
  /// `out[i]` is the highest of elements `i`, `i + groups` and so on, passing over NaN. `groups` is
  /// a multiple of kGroupStep, and at most `count`.
  void (*group_maxima)(const float* x, std::int64_t count, std::int64_t groups, float* out);
  /// Lists the positions of the values that are not below `threshold`, and returns their number.
  /// `out` has room for `count`.
  std::int64_t (*select)(const float* x, std::int64_t count, float threshold, std::int32_t* out);
  /// Turns values into integers that compare as they rank. `out` may be `x`.
  void (*to_keys)(const float* x, std::int64_t count, std::int32_t* out);
  /// Lists the positions of a few values, the highest first. Equal values keep their order.
  void (*order)(const float* x, std::int64_t count, std::int32_t* out);
  double (*sum_below)(const float* x, std::int64_t count, float threshold);
  void (*fill)(DType dtype, float value, std::int64_t count, void* out);
};

}  // namespace foothill
