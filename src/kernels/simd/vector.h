// The vector types of one target, and what the compiler's vector extensions lack.
//
// Everything in this folder and in the `isa` folders is compiled once for each instruction set,
// into a namespace of its own. Such code must leave no shared inline function out of line, or the
// linker may hand its copy to an older CPU; a test checks the symbols.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if FOOTHILL_VECTOR_BYTES > 16
// GCC 12 warns of the undefined vectors that its own intrinsics pass around.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(FOOTHILL_NEON)
#include <arm_neon.h>
#endif

#define FOOTHILL_INLINE [[gnu::always_inline]] inline
/// For loops over arrays that must live in registers.
#define FOOTHILL_UNROLL _Pragma("GCC unroll 64")

/// The name of an x86 intrinsic at this target's width.
#if FOOTHILL_VECTOR_BYTES == 64
#define FOOTHILL_X86(name) _mm512_##name
#elif FOOTHILL_VECTOR_BYTES == 32
#define FOOTHILL_X86(name) _mm256_##name
#endif

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kVectorBytes = FOOTHILL_VECTOR_BYTES;
/// 32-bit lanes in a vector.
inline constexpr int kLanes = kVectorBytes / 4;

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};
template <class T, int kCount = kVectorBytes / sizeof(T)>
using Vec = typename VectorOf<T, kCount>::Type;

using Floats = Vec<float>;
using Ints = Vec<std::int32_t>;
using Words = Vec<std::uint32_t>;  ///< Bits, or integers that may wrap around.
using Native = Vec<long long>;     ///< What integer intrinsics take.

template <class To, class From>
FOOTHILL_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class V>
FOOTHILL_INLINE V load(const void* address) {
  V value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class V>
FOOTHILL_INLINE void store(void* address, V value) {
  std::memcpy(address, &value, sizeof value);
}

template <class T>
FOOTHILL_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Unlike a sum, this keeps the sign of a zero.
}

/// 0, 1, 2 and so on.
FOOTHILL_INLINE Ints lane_indices() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

/// `a * b + c`, rounded once where the target can.
FOOTHILL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(FOOTHILL_X86)
  return FOOTHILL_X86(fmadd_ps)(a, b, c);
#elif defined(FOOTHILL_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// `b` if either is NaN.
FOOTHILL_INLINE Floats max(Floats a, Floats b) {
#if defined(FOOTHILL_X86)
  return FOOTHILL_X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

/// `b` if either is NaN.
FOOTHILL_INLINE Floats min(Floats a, Floats b) {
#if defined(FOOTHILL_X86)
  return FOOTHILL_X86(min_ps)(a, b);
#else
  return a < b ? a : b;
#endif
}

FOOTHILL_INLINE Floats abs(Floats x) { return as<Floats>(as<Words>(x) & 0x7FFFFFFF); }
FOOTHILL_INLINE Ints is_nan(Floats x) { return x != x; }  // NOLINT(misc-redundant-expression)
FOOTHILL_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

/// To the nearest integer, ties to even. The value must fit.
FOOTHILL_INLINE Ints round_to_ints(Floats x) {
#if defined(FOOTHILL_X86)
  return as<Ints>(FOOTHILL_X86(cvtps_epi32)(x));
#elif defined(FOOTHILL_NEON)
  return vcvtnq_s32_f32(x);
#else
  const Floats shift = as<Floats>((as<Words>(x) & 0x80000000) | as<Words>(splat(0x1p23F)));
  return __builtin_convertvector(abs(x) < 0x1p23F ? x + shift - shift : x, Ints);
#endif
}

/// Keeps a value in a register here, so the compiler cannot reorder the sums that it belongs to.
template <class V>
FOOTHILL_INLINE void pin([[maybe_unused]] V& value) {
#if defined(FOOTHILL_X86)
  asm volatile("" : "+v"(value));
#elif defined(__x86_64__)
  asm volatile("" : "+x"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

/// Starts loading the cache line `offset` bytes on, which need not exist. Level 1 is the L1 cache.
template <int kLevel = 1>
FOOTHILL_INLINE void prefetch(const void* address, std::int64_t offset = 0) {
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(address) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 4 - kLevel);  // NOLINT(*-int-to-ptr)
}

/// Calls `function.operator()<value>()`, for a value that is one of kValues.
template <auto... kValues, class T, class Function>
FOOTHILL_INLINE void with_constant(T value, Function&& function) {
  (void)((value == kValues && (function.template operator()<kValues>(), true)) || ...);
}

}  // namespace foothill::FOOTHILL_TARGET
