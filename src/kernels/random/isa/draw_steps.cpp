// Each pair of random numbers is a cipher of its index, so threads can draw any part of a sequence.

#include "kernels/simd/elementary.h"
#include "kernels/simd/elements.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;
using enum Distribution::Kind;

constexpr int kPairs = kDrawGroup / 2;
constexpr int kPairVectors = kPairs / kLanes;

/// Threefry-2x32 with 20 rounds (Salmon et al., 2011), which needs no multiplication.
FOOTHILL_INLINE void encipher(Words (&low)[kPairVectors], Words (&high)[kPairVectors],
                              std::uint64_t key) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto first = static_cast<std::uint32_t>(key);
  const auto second = static_cast<std::uint32_t>(key >> 32);
  const std::uint32_t keys[] = {first, second, first ^ second ^ 0x1BD11BDA};
  FOOTHILL_UNROLL
  for (std::uint32_t round = 0; round <= 20; ++round) {
    FOOTHILL_UNROLL
    for (int j = 0; j < kPairVectors; ++j) {
      if (round % 4 == 0) {
        low[j] += keys[round / 4 % 3];
        high[j] += keys[(round / 4 + 1) % 3] + round / 4;
      }
      if (round == 20) continue;
      const int turn = kRotations[round % 8];
      low[j] += high[j];
      high[j] = (high[j] << turn | high[j] >> (32 - turn)) ^ low[j];
    }
  }
}

/// From 0 up to but without 1.
FOOTHILL_INLINE Floats fraction_of(Words bits) { return to_floats(as<Ints>(bits >> 8)) * 0x1p-24F; }

template <DType kType>
FOOTHILL_INLINE void store_draws(Distribution distribution, Floats x, std::byte* out) {
  const Floats a = splat(distribution.a);
  const Floats b = splat(distribution.b);
  if (distribution.kind == kBernoulli)
    return store_floats<kType>(out, x < a ? splat(1.0F) : Floats{});
  if (distribution.kind == kNormal) return store_floats<kType>(out, multiply_add(x, b, a));
  // What rounds up to the end wraps around to the start, which so gets its full share.
  store_floats<kType>(out, multiply_add(x, b - a, a));
  const Floats rounded = load_floats<kType>(out);
  store_floats<kType>(out, rounded < b ? rounded : a);
}

template <DType kType>
[[gnu::noinline]] void draw_group(Distribution distribution, std::uint64_t key, std::int64_t first,
                                  std::byte* out) {
  Words low[kPairVectors];
  Words high[kPairVectors];
  FOOTHILL_UNROLL
  for (int j = 0; j < kPairVectors; ++j) {
    low[j] = as<Words>(lane_indices()) + static_cast<std::uint32_t>(first / 2 + j * kLanes);
    high[j] = splat(static_cast<std::uint32_t>(first / 2 >> 32));
  }
  encipher(low, high, key);
  FOOTHILL_UNROLL
  for (int j = 0; j < kPairVectors; ++j) {
    Floats x = fraction_of(low[j]);
    Floats y = fraction_of(high[j]);
    if (distribution.kind == kNormal) {  // By Box and Muller.
      const Floats radius = sqrt(-2.0F * log(1.0F - x));
      const Floats angle = 6.28318531F * y;
      x = radius * cos(angle);
      y = radius * sin(angle);
    }
    store_draws<kType>(distribution, x, out + bytes(kType, j * kLanes));
    store_draws<kType>(distribution, y, out + bytes(kType, kPairs + j * kLanes));
  }
}

void draw(Distribution distribution, std::uint64_t key, std::int64_t first, std::int64_t count,
          DType dtype, void* out) {
  with_constant<kInt8, kFloat16, kBFloat16, kFloat32>(dtype, [&]<DType kType> {
    for (std::int64_t i = 0; i < count; i += kDrawGroup) {
      std::byte* to = static_cast<std::byte*>(out) + bytes(kType, i);
      std::byte last[bytes(kType, kDrawGroup)];
      const bool is_whole = i + kDrawGroup <= count;
      draw_group<kType>(distribution, key, first + i, is_whole ? to : last);
      if (!is_whole) std::memcpy(to, last, bytes(kType, count - i));
    }
  });
}

}  // namespace

void install_draw_steps(KernelTable& table) { table.random = {draw}; }

}  // namespace foothill::FOOTHILL_TARGET
