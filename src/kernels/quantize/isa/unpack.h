// From a run of codes to floats, in registers.

#pragma once

#include "kernels/quantize/isa/codec.h"
#include "kernels/quantize/weight_kernels.h"
#include "kernels/simd/dot.h"
#include "kernels/simd/shuffle.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kRunVectors = kRunCodes / kLanes;
template <Code kCode>
inline constexpr std::int64_t kRunBytes = kRunCodes * traits(kCode).bits / 8;

/// Whether there are 32 vector registers, and not 16.
#if FOOTHILL_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr bool kManyRegisters = true;
#else
inline constexpr bool kManyRegisters = false;
#endif

/// Which nibble of a run is unpacked to a place. Applying this twice changes nothing.
constexpr int nibble_at(int place) {
  if (kVectorBytes == 64) return (place & ~9) | (place & 1) << 3 | (place >> 3 & 1);
  if (kVectorBytes == 32) return (place & 16) | (place & 3) << 2 | (place >> 2 & 3);
  return place;
}

#if defined(FOOTHILL_X86)
template <Code kCode>
constexpr float nibble_value(int nibble) {
  constexpr float kE2M1Sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  if (kCode == Code::kInt4) return static_cast<float>((nibble ^ 8) - 8);
  return nibble < 8 ? kE2M1Sizes[nibble] : -kE2M1Sizes[nibble - 8];
}

/// The values of all nibbles, or else byte kByte of each, repeated to fill a vector.
template <Code kCode, class T, int kByte = 0>
inline constexpr Vec<T> kNibbleTable = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  if constexpr (std::is_same_v<T, float>) {
    return Floats{nibble_value<kCode>(kIndex)...};
  } else {
    return Vec<T>{static_cast<T>(
        __builtin_bit_cast(std::uint32_t, nibble_value<kCode>(kIndex % 16)) >> 8 * kByte)...};
  }
}(std::make_integer_sequence<int, kVectorBytes / sizeof(T)>{});
#endif

template <Code kCode>
FOOTHILL_INLINE Floats unpack_nibbles(const std::byte* run, int index) {
#if FOOTHILL_VECTOR_BYTES == 64
  const Vec<std::uint64_t> shifts{0, 8, 16, 24, 4, 12, 20, 28};
  const auto nibbles = splat(load<std::uint64_t>(run + 8 * index)) >> shifts;
  return _mm512_permutexvar_ps(as<Native>(nibbles), kNibbleTable<kCode, float>);
#elif FOOTHILL_VECTOR_BYTES == 32
  // Every value is a bfloat16, whose two bytes are looked up.
  const auto both = as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(run)));
  const auto nibbles = as<Native>(both >> Words{0, 0, 0, 0, 4, 4, 4, 4} & 0x0F0F0F0F);
  const Native low = _mm256_shuffle_epi8(as<Native>(kNibbleTable<kCode, std::uint8_t, 2>), nibbles);
  const Native high =
      _mm256_shuffle_epi8(as<Native>(kNibbleTable<kCode, std::uint8_t, 3>), nibbles);
  const auto pairs =
      as<Words>(index < 2 ? zip<std::uint8_t, 0>(low, high) : zip<std::uint8_t, 1>(low, high));
  return as<Floats>(index % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000);
#else
  return decode_lanes<kCode>(load_codes<4>(run, index * kLanes, AllLanes{}));
#endif
}

#if defined(FOOTHILL_X86) || defined(FOOTHILL_NEON)
/// Both are float16 with fewer bits, subnormals and all.
template <Code kCode>
FOOTHILL_INLINE Floats unpack_float8(const std::byte* run, int index) {
  const std::byte* address = run + index / 2 * 2 * kLanes;
#if defined(FOOTHILL_X86)
  auto codes =
      as<UnsignedShorts>(FOOTHILL_X86(cvtepi8_epi16)(load<Vec<long long, kLanes / 4>>(address)));
#else
  auto codes = as<UnsignedShorts>(vmovl_s8(load<int8x8_t>(address)));
#endif
  // E4M3 lacks the exponent's top bit. A carry sets it just where the other seven say NaN.
  codes = kCode == Code::kE5M2 ? codes << 8 : (codes ^ ((codes + 1) & 0x80)) << 7;
  const auto half = [=]<int kFirst, int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(codes, codes, (kFirst + kLane)...);
  };
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  return from_float16(index % 2 == 0 ? half.template operator()<0>(kAll)
                                     : half.template operator()<kLanes>(kAll));
}
#endif

/// Vector `index` of a run, without unpacked_unit(). The compiler shares steps between vectors.
template <Code kCode>
[[gnu::flatten]] FOOTHILL_INLINE Floats unpack(const std::byte* run, int index) {
  if constexpr (traits(kCode).bits == 4) {
    return unpack_nibbles<kCode>(run, index);
#if defined(FOOTHILL_X86) || defined(FOOTHILL_NEON)
  } else if constexpr (kCode == Code::kE4M3 || kCode == Code::kE5M2) {
    return unpack_float8<kCode>(run, index);
#endif
  } else {
    const Floats values = decode_lanes<kCode>(load_int8(run + index * kLanes));
    return unpacked_unit(kCode) == 1 ? values : values * (1 / unpacked_unit(kCode));
  }
}

/// Calls `body(group, begin, end)` for the part of each group within those steps of a block.
template <class Body>
FOOTHILL_INLINE void for_each_group(const WeightBlock& block, std::int64_t begin, std::int64_t end,
                                    const Body& body) {
  const std::int64_t size = block.group_size;
  std::int64_t group = begin == 0 ? 0 : (begin + block.skipped) / size;
  for (std::int64_t stop = (group + 1) * size - block.skipped; begin < end; stop += size, ++group) {
    body(group, begin, smaller(stop, end));
    begin = stop;
  }
}

/// Adds the lanes of dot products to the sums of a block, from a row and a column on.
template <int kRows, int kColumns>
FOOTHILL_INLINE void add_dots(const WeightBlock& block, const Floats (&dots)[kRows][kColumns],
                              std::int64_t row, std::int64_t column) {
  constexpr int kCount = kRows * kColumns;
  float totals[round_up(kCount, kLanes)];
  FOOTHILL_UNROLL
  for (int first = 0; first < kCount; first += kLanes) {
    Floats some[kLanes] = {};
    FOOTHILL_UNROLL
    for (int i = first; i < first + kLanes; ++i) {
      if (i < kCount) some[i - first] = dots[i / kColumns][i % kColumns];
    }
    store(totals + first, reduce_each(some, kAdd));
  }
  float* sums = block.sums + row * block.sums_stride + column;
  FOOTHILL_UNROLL
  for (int i = 0; i < kCount; ++i)
    sums[i / kColumns * block.sums_stride + i % kColumns] += totals[i];
}

}  // namespace foothill::FOOTHILL_TARGET
