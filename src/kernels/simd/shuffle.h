// Moving lanes. A "part" is 16 bytes of a vector: shuffles within parts are the cheap ones.

#pragma once

#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kParts = kVectorBytes / 16;

/// Lane i is lane `Rule::source(i)` of `a` followed by `b`.
template <class Rule, class V, int... kLane>
FOOTHILL_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, Rule::source(kLane)...);
}

template <class T, class Rule, class V>
FOOTHILL_INLINE V shuffle(V a, V b) {
  return as<V>(shuffle<Rule>(as<Vec<T>>(a), as<Vec<T>>(b),
                             std::make_integer_sequence<int, kVectorBytes / sizeof(T)>{}));
}

template <int kHalfLanes>
struct InterleaveRule {
  static constexpr int source(int lane) { return lane / 2 + lane % 2 * kHalfLanes; }
};

/// Elements T of the vector's first and second halves, in turn.
template <class T>
FOOTHILL_INLINE Words interleave_halves(Words x) {
  return shuffle<T, InterleaveRule<kVectorBytes / sizeof(T) / 2>>(x, x);
}

template <int kPerPart, int kHalf>
struct ZipRule {
  static constexpr int source(int lane) {
    const int within = lane % kPerPart;
    return lane - within + kHalf * kPerPart / 2 + within / 2 + lane % 2 * kPerPart * kParts;
  }
};

/// Within each part, interleaves the elements T of half 0 or half 1 of `a` and `b`.
template <class T, int kHalf, class V>
FOOTHILL_INLINE V zip(V a, V b) {
  return shuffle<T, ZipRule<16 / sizeof(T), kHalf>>(a, b);
}

template <int kParity>
struct UnzipRule {
  static constexpr int source(int lane) { return (lane / 2 * 2 + kParity) * 2 + lane % 2; }
};

/// The even or the odd parts of `a`, then those of `b`.
template <int kParity, class V>
FOOTHILL_INLINE V unzip_parts(V a, V b) {
  return shuffle<std::uint64_t, UnzipRule<kParity>>(a, b);
}

/// Reorders the parts of kCount vectors from "part 0 of each, then part 1 of each" to their
/// natural order.
template <int kCount, class V>
FOOTHILL_INLINE void transpose_parts(V (&vectors)[kCount]) {
  FOOTHILL_UNROLL
  for (int round = 1; round < kParts; round *= 2) {
    V next[kCount];
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      next[i] = unzip_parts<0>(vectors[2 * i], vectors[2 * i + 1]);
      next[kCount / 2 + i] = unzip_parts<1>(vectors[2 * i], vectors[2 * i + 1]);
    }
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = next[i];
  }
}

/// Interleaves four vectors of elements T within parts: `out[j * step]` gets quarter j of each.
template <class T, class Pair>
FOOTHILL_INLINE void zip_four(const Words* in, Words* out, int step) {
  const Words low[2] = {zip<T, 0>(in[0], in[1]), zip<T, 0>(in[2], in[3])};
  const Words high[2] = {zip<T, 1>(in[0], in[1]), zip<T, 1>(in[2], in[3])};
  out[0] = zip<Pair, 0>(low[0], low[1]);
  out[step] = zip<Pair, 1>(low[0], low[1]);
  out[2 * step] = zip<Pair, 0>(high[0], high[1]);
  out[3 * step] = zip<Pair, 1>(high[0], high[1]);
}

FOOTHILL_INLINE void transpose(Words (&square)[kLanes]) {
  Words zipped[kLanes];
  FOOTHILL_UNROLL
  for (int i = 0; i < kParts; ++i) {
    zip_four<std::uint32_t, std::uint64_t>(square + 4 * i, zipped + i, kParts);
  }
  transpose_parts(zipped);
  FOOTHILL_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
}

/// Lane i is all lanes of `vectors[i]`, combined. Much cheaper than reducing each on its own.
template <class V, class Combine>
FOOTHILL_INLINE V reduce_each(const V (&vectors)[kLanes], Combine combine) {
  V level[kParts];
  FOOTHILL_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const V* four = vectors + 4 * i;
    using std::uint32_t, std::uint64_t;
    const V a = combine(zip<uint32_t, 0>(four[0], four[1]), zip<uint32_t, 1>(four[0], four[1]));
    const V b = combine(zip<uint32_t, 0>(four[2], four[3]), zip<uint32_t, 1>(four[2], four[3]));
    level[i] = combine(zip<uint64_t, 0>(a, b), zip<uint64_t, 1>(a, b));
  }
  FOOTHILL_UNROLL
  for (int count = kParts / 2; count > 0; count /= 2) {
    FOOTHILL_UNROLL
    for (int i = 0; i < count; ++i) {
      const V a = level[2 * i];
      const V b = level[2 * i + 1];
      level[i] = combine(unzip_parts<0>(a, b), unzip_parts<1>(a, b));
    }
  }
  return level[0];
}

template <int kDistance>
struct SwapRule {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

/// All 32-bit lanes of a vector, combined.
template <int kDistance = kLanes / 2, class V, class Combine>
FOOTHILL_INLINE auto reduce(V vector, Combine combine) {
  if constexpr (kDistance == 0) {
    return vector[0];
  } else {
    const V swapped = shuffle<std::uint32_t, SwapRule<kDistance>>(vector, vector);
    return reduce<kDistance / 2>(combine(vector, swapped), combine);
  }
}

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kMax = [](Floats a, Floats b) { return max(a, b); };
inline constexpr auto kMin = [](Floats a, Floats b) { return min(a, b); };

}  // namespace foothill::FOOTHILL_TARGET
