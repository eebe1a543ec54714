// Loading and storing kLanes elements of any type as floats.

#pragma once

#include "foothill/matrix.h"
#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

using HalfLanes = Vec<std::uint16_t, kLanes>;
using ByteLanes = Vec<std::int8_t, kLanes>;

FOOTHILL_INLINE Words widen(HalfLanes x) {
#if defined(FOOTHILL_X86)
  return as<Words>(FOOTHILL_X86(cvtepu16_epi32)(as<Vec<long long, kLanes / 4>>(x)));
#elif defined(FOOTHILL_NEON)
  return vmovl_u16(x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

/// The values must fit.
FOOTHILL_INLINE HalfLanes narrow(Words x) {
#if FOOTHILL_VECTOR_BYTES == 32
  const auto whole = as<Native>(x);
  return as<HalfLanes>(
      _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#else
  return __builtin_convertvector(x, HalfLanes);
#endif
}

FOOTHILL_INLINE Ints load_int8(const void* address) {
#if FOOTHILL_VECTOR_BYTES == 64
  return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(address)));
#elif FOOTHILL_VECTOR_BYTES == 32
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<long long>(address))));
#elif defined(FOOTHILL_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(load<std::uint32_t>(address))))));
#else
  return __builtin_convertvector(load<ByteLanes>(address), Ints);
#endif
}

/// The low byte of each lane.
FOOTHILL_INLINE ByteLanes low_bytes(Ints x) {
#if FOOTHILL_VECTOR_BYTES == 32
  const auto halves = as<__m128i>(narrow(as<Words>(x) & 0xFF));
  return as<ByteLanes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  return __builtin_convertvector(x, ByteLanes);
#endif
}

/// Gives each lane the 32 bits that hold its nibble.
FOOTHILL_INLINE Words broadcast_nibbles(const void* address) {
#if FOOTHILL_VECTOR_BYTES == 64
  const auto* words = static_cast<const std::uint32_t*>(address);
  return lane_indices() < 8 ? splat(load<std::uint32_t>(words))
                            : splat(load<std::uint32_t>(words + 1));
#else
  using Packed = std::conditional_t<kLanes == 8, std::uint32_t, std::uint16_t>;
  return splat<std::uint32_t>(load<Packed>(address));
#endif
}

FOOTHILL_INLINE Ints load_int4(const void* address) {
  return as<Ints>(broadcast_nibbles(address) << as<Words>(28 - 4 * (lane_indices() & 7))) >> 28;
}

#if FOOTHILL_VECTOR_BYTES == 64
/// A permutation looks only at the low four bits of each index.
FOOTHILL_INLINE Floats low_nibbles_to_floats(Words codes) {
  return _mm512_permutexvar_ps(as<Native>(codes), to_floats((lane_indices() ^ 8) - 8));
}
#endif

/// Stores the low four bits of each lane.
FOOTHILL_INLINE void store_nibbles(void* address, Ints x) {
  const auto pairs = as<Vec<std::uint16_t, kLanes / 2>>(low_bytes(x & 15));
  store(address, __builtin_convertvector(pairs | pairs >> 4, Vec<std::uint8_t, kLanes / 2>));
}

FOOTHILL_INLINE Floats from_float16(HalfLanes x) {
#if defined(FOOTHILL_X86)
  return FOOTHILL_X86(cvtph_ps)(as<Vec<long long, kLanes / 4>>(x));
#elif defined(FOOTHILL_NEON)
  return vcvt_f32_f16(as<float16x4_t>(x));
#else
  const Words half = widen(x);
  const Words size = half & 0x7FFF;
  const Words normal = (size << 13) + (size >= 0x7C00 ? splat(224U << 23) : splat(112U << 23));
  const auto subnormal = as<Words>(to_floats(as<Ints>(size)) * 0x1p-24F);
  return as<Floats>((size < 0x400 ? subnormal : normal) | (half ^ size) << 16);
#endif
}

FOOTHILL_INLINE HalfLanes to_float16(Floats x) {
#if defined(FOOTHILL_X86)
  return as<HalfLanes>(FOOTHILL_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FOOTHILL_NEON)
  return as<HalfLanes>(vcvt_f16_f32(x));
#else
  const Floats size = min(splat(65536.0F), abs(x));
  const auto word = as<Words>(size);
  const Words normal = (word - (112U << 23) + 0xFFF + (word >> 13 & 1)) >> 13;
  // Floats from 0.5 up are 2^-24 apart, as float16's subnormals are.
  const Words subnormal = as<Words>(size + 0.5F) - as<Words>(splat(0.5F));
  const Words half = is_nan(x) ? splat(0x7E00U) : size < 0x1p-14F ? subnormal : normal;
  return narrow(half | (as<Words>(x) >> 16 & 0x8000));
#endif
}

FOOTHILL_INLINE HalfLanes to_bfloat16(Floats x) {
  const auto word = as<Words>(x);
  return narrow(is_nan(x) ? splat(0x7FC0U) : (word + 0x7FFF + (word >> 16 & 1)) >> 16);
}

/// Rounds to even and clamps. NaN becomes 0.
FOOTHILL_INLINE Ints saturate(Floats x, float lowest, float highest) {
  return round_to_ints(is_nan(x) ? Floats{} : min(max(x, splat(lowest)), splat(highest)));
}

template <DType kType>
FOOTHILL_INLINE Floats load_floats(const void* address) {
  if constexpr (kType == DType::kFloat32) {
    return load<Floats>(address);
  } else if constexpr (kType == DType::kFloat16) {
    return from_float16(load<HalfLanes>(address));
  } else if constexpr (kType == DType::kBFloat16) {
    return as<Floats>(widen(load<HalfLanes>(address)) << 16);
  } else if constexpr (kType == DType::kInt32) {
    return to_floats(load<Ints>(address));
  } else if constexpr (kType == DType::kInt8) {
    return to_floats(load_int8(address));
  } else {
    static_assert(kType == DType::kInt4);
#if FOOTHILL_VECTOR_BYTES == 64
    return low_nibbles_to_floats(broadcast_nibbles(address) >> as<Words>(4 * (lane_indices() & 7)));
#else
    return to_floats(load_int4(address));
#endif
  }
}

/// Rounds to even. Integers saturate, and take NaN as 0.
template <DType kType>
FOOTHILL_INLINE void store_floats(void* address, Floats x) {
  if constexpr (kType == DType::kFloat32) {
    store(address, x);
  } else if constexpr (kType == DType::kFloat16) {
    store(address, to_float16(x));
  } else if constexpr (kType == DType::kBFloat16) {
    store(address, to_bfloat16(x));
  } else if constexpr (kType == DType::kInt32) {
    store(address, x >= 0x1p31F ? splat(INT32_MAX) : saturate(x, -0x1p31F, 0x1.fffffep30F));
  } else if constexpr (kType == DType::kInt8) {
    store(address, low_bytes(saturate(x, -128, 127)));
  } else {
    static_assert(kType == DType::kInt4);
    store_nibbles(address, saturate(x, -8, 7));
  }
}

/// A count of lanes that is known to be all of them.
using AllLanes = std::integral_constant<int, kLanes>;

/// Loads elements `index` to `index + count` of an array, and gives 0 for the other lanes.
template <DType kType, class Count>
FOOTHILL_INLINE Floats load_floats(const void* array, std::int64_t index, Count count) {
  const auto* address = static_cast<const std::byte*>(array) + (index * bits(kType) >> 3);
  if constexpr (std::is_same_v<Count, AllLanes>) {
    return load_floats<kType>(address);
  } else {
    std::byte padded[kVectorBytes] = {};
    std::memcpy(padded, address, (count * bits(kType) + 7) / 8);
    return lane_indices() < count ? load_floats<kType>(padded) : Floats{};
  }
}

/// Stores elements `index` to `index + count`. A byte's unused second half becomes 0.
template <DType kType, class Count>
FOOTHILL_INLINE void store_floats(void* array, std::int64_t index, Count count, Floats x) {
  auto* address = static_cast<std::byte*>(array) + (index * bits(kType) >> 3);
  if constexpr (std::is_same_v<Count, AllLanes>) {
    store_floats<kType>(address, x);
  } else {
    std::byte padded[kVectorBytes];
    store_floats<kType>(padded, lane_indices() < count ? x : Floats{});
    std::memcpy(address, padded, (count * bits(kType) + 7) / 8);
  }
}

/// Calls `body(index, count)` for each vector of an array: with AllLanes, and at a ragged end with
/// an int. The loop is thus written once. A body of only a few instructions wants kUnroll.
template <int kUnroll = 1, class Body>
[[gnu::flatten]] FOOTHILL_INLINE void for_each_vector(std::int64_t length, const Body& body) {
  std::int64_t index = 0;
  if constexpr (kUnroll > 1) {
    for (; index + kUnroll * kLanes <= length; index += kUnroll * kLanes) {
      FOOTHILL_UNROLL
      for (int i = 0; i < kUnroll; ++i) body(index + i * kLanes, AllLanes{});
    }
  }
  for (; index + kLanes <= length; index += kLanes) body(index, AllLanes{});
  if (index < length) body(index, static_cast<int>(length - index));
}

/// Calls `function.operator()<dtype>()` for float16, bfloat16 or float32.
template <class Function>
FOOTHILL_INLINE void with_float_type(DType dtype, Function&& function) {
  with_constant<DType::kFloat16, DType::kBFloat16, DType::kFloat32>(dtype, function);
}

/// Calls `function.operator()<dtype>()` for any type.
template <class Function>
FOOTHILL_INLINE void with_type(DType dtype, Function&& function) {
  with_constant<DType::kInt4, DType::kInt8, DType::kInt32>(dtype, function);
  with_float_type(dtype, function);
}

}  // namespace foothill::FOOTHILL_TARGET
