// Finding and ordering the highest values of a row, without sorting the rest. As in PyTorch's sort,
// NaN is above all.

#pragma once

#include <cstdint>
#include <span>

#include "kernels/ranking/ranking_steps.h"
#include "support/memory.h"

namespace foothill {

using FloatSpan = std::span<const float>;
using Positions = std::span<std::int32_t>;

/// One thread's working memory, for rows of up to `capacity` values, which is below 2^31. The
/// positions that it returns last until its next search.
class Ranker {
 public:
  Ranker(const RankingTable& steps, std::int64_t capacity);

  /// Those of the values that are not below `threshold`, in rising order.
  Positions not_below(FloatSpan x, float threshold);
  /// Those of the `k` highest values and of a few more, with all their equals. The highest comes
  /// first, and of equal values the earlier.
  Positions leading(FloatSpan x, std::int64_t k);
  /// The first `k` of those.
  Positions top(FloatSpan x, std::int64_t k) { return leading(x, k).first(k); }
  /// Puts the position of the highest value first. Those of equal values keep their order.
  void sort(FloatSpan x, Positions positions);

 private:
  /// A value that at least `k` reach, and seldom many more.
  float bound(FloatSpan x, std::int64_t k);
  /// Lists the positions of the `count` values in `values_`, which it overwrites, as sort() would.
  const std::int32_t* order(std::int64_t count);

  const RankingTable& steps_;
  Scratch memory_;
  std::int32_t* found_;
  float* values_;
  std::int32_t* orders_[2];
  float* maxima_;
};

}  // namespace foothill
