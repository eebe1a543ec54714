#include "kernels/ranking/ranker.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "support/integers.h"

namespace foothill {

Ranker::Ranker(const RankingTable& steps, std::int64_t capacity)
    : steps_(steps),
      memory_(5 * capacity * std::int64_t{sizeof(float)}),
      found_(memory_.data<std::int32_t>()),
      values_(memory_.data<float>() + capacity),
      orders_{found_ + 2 * capacity, found_ + 3 * capacity},
      maxima_(values_ + 3 * capacity) {}

Positions Ranker::not_below(FloatSpan x, float threshold) {
  return {found_, found_ + steps_.select(x.data(), std::ssize(x), threshold, found_)};
}

Positions Ranker::leading(FloatSpan x, std::int64_t k) {
  if (k == 0) return {};
  const Positions found = not_below(x, bound(x, k));
  sort(x, found);
  return found;
}

void Ranker::sort(FloatSpan x, Positions positions) {
  const std::int64_t count = std::ssize(positions);
  for (std::int64_t i = 0; i < count; ++i) values_[i] = x[positions[i]];
  const std::int32_t* sorted = order(count);
  std::int32_t* before = orders_[sorted == orders_[0] ? 1 : 0];
  std::ranges::copy(positions, before);
  for (std::int64_t i = 0; i < count; ++i) positions[i] = before[sorted[i]];
}

float Ranker::bound(FloatSpan x, std::int64_t k) {
  // The k-th highest of the maxima of 2k groups lets about 1.4k values of a random row pass.
  const std::int64_t groups = round_up(2 * k, kGroupStep);
  if (groups >= std::ssize(x)) return -std::numeric_limits<float>::infinity();
  steps_.group_maxima(x.data(), std::ssize(x), groups, maxima_);
  std::copy_n(maxima_, groups, values_);
  return maxima_[order(groups)[k - 1]];
}

const std::int32_t* Ranker::order(std::int64_t count) {
  auto [from, to] = orders_;
  if (count <= kMaxOrdered) {
    steps_.order(values_, count, from);
    return from;
  }
  // A radix sort, from the lowest byte of the keys.
  auto* const keys = reinterpret_cast<std::int32_t*>(values_);
  steps_.to_keys(values_, count, keys);
  const auto digit = [keys](std::int32_t position, int byte) {
    const std::uint32_t falling = static_cast<std::uint32_t>(keys[position]) ^ 0x7FFFFFFF;
    return falling >> (8 * byte) & 0xFF;
  };
  std::iota(from, from + count, 0);
  for (int byte = 0; byte < 4; ++byte) {
    std::array<std::int32_t, 256> starts{};
    for (std::int32_t i = 0; i < count; ++i) ++starts[digit(i, byte)];
    if (starts[digit(0, byte)] == count) continue;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
    for (std::int64_t i = 0; i < count; ++i) to[starts[digit(from[i], byte)]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

}  // namespace foothill
