// Integer products that add neighbouring lanes.

#pragma once

#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

using Shorts = Vec<std::int16_t>;
using UnsignedShorts = Vec<std::uint16_t>;

/// Half a vector of bytes, each widened without sign.
FOOTHILL_INLINE Shorts load_unsigned_shorts(const void* address) {
#if defined(FOOTHILL_X86)
  return as<Shorts>(FOOTHILL_X86(cvtepu8_epi16)(load<Vec<long long, kLanes / 4>>(address)));
#elif defined(FOOTHILL_NEON)
  return as<Shorts>(vmovl_u8(load<uint8x8_t>(address)));
#else
  return __builtin_convertvector(load<Vec<std::uint8_t, 2 * kLanes>>(address), Shorts);
#endif
}

/// The signed low and high bytes of each 16 bits.
FOOTHILL_INLINE Shorts even_bytes(Words x) { return as<Shorts>(as<UnsignedShorts>(x) << 8) >> 8; }
FOOTHILL_INLINE Shorts odd_bytes(Words x) { return as<Shorts>(x) >> 8; }

/// The same, unsigned.
FOOTHILL_INLINE Shorts even_unsigned_bytes(Words x) { return as<Shorts>(x & 0x00FF00FF); }
FOOTHILL_INLINE Shorts odd_unsigned_bytes(Words x) {
  return as<Shorts>(as<UnsignedShorts>(x) >> 8);
}

/// Sums of two neighbouring products.
FOOTHILL_INLINE Words dot_pairs(Shorts a, Shorts b) {
#if defined(FOOTHILL_X86)
  return as<Words>(FOOTHILL_X86(madd_epi16)(as<Native>(a), as<Native>(b)));
#elif defined(FOOTHILL_NEON)
  return as<Words>(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
  const auto low = [](Shorts x) { return as<Ints>(as<Words>(x) << 16) >> 16; };
  return as<Words>(low(a) * low(b)) + as<Words>((as<Ints>(a) >> 16) * (as<Ints>(b) >> 16));
#endif
}

/// Sums of two neighbouring products of bytes. They must fit 16 bits, which full bytes may not.
FOOTHILL_INLINE Shorts dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
#if defined(FOOTHILL_X86)
  return as<Shorts>(
      FOOTHILL_X86(maddubs_epi16)(as<Native>(unsigned_bytes), as<Native>(signed_bytes)));
#else
  return even_unsigned_bytes(unsigned_bytes) * even_bytes(signed_bytes) +
         odd_unsigned_bytes(unsigned_bytes) * odd_bytes(signed_bytes);
#endif
}

FOOTHILL_INLINE Words add_pairs(Shorts x) { return dot_pairs(x, splat<std::int16_t>(1)); }

#if defined(FOOTHILL_VNNI)
/// Adds four neighbouring products of bytes to each sum, exactly.
FOOTHILL_INLINE Words dot_byte_quads(Words sums, Words unsigned_bytes, Words signed_bytes) {
  // With the intrinsic, GCC 12 copies every sum to another register and back.
#if FOOTHILL_VECTOR_BYTES == 64
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
  return sums;
}
#elif defined(FOOTHILL_SDOT)
/// Adds four neighbouring products of signed bytes to each sum, exactly.
FOOTHILL_INLINE Words dot_byte_quads(Words sums, Words a, Words b) {
  return as<Words>(vdotq_s32(as<Ints>(sums), as<int8x16_t>(a), as<int8x16_t>(b)));
}
#endif

}  // namespace foothill::FOOTHILL_TARGET
