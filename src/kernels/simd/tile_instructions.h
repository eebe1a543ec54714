// AMX's instructions, and nothing else: the tests put a model in this file's place.
//
// GCC 12's intrinsics take the tiles' numbers as macro text and do not declare the memory that they
// read, so these are in assembly.

#pragma once

#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

template <class Configuration>
FOOTHILL_INLINE void load_tile_configuration(const Configuration& configuration) {
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}

template <class Configuration>
FOOTHILL_INLINE void store_tile_configuration(Configuration& configuration) {
  asm volatile("sttilecfg %0" : "=m"(configuration));
}

FOOTHILL_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
FOOTHILL_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FOOTHILL_INLINE void load_tile(const void* address, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(address), "r"(stride), "i"(kTile)
               : "memory");
}

/// A load that displaces little from L1.
template <int kTile>
FOOTHILL_INLINE void stream_tile(const void* address, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(address), "r"(stride), "i"(kTile)
               : "memory");
}

template <int kTile>
FOOTHILL_INLINE void store_tile(void* address, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(address), "r"(stride), "i"(kTile)
               : "memory");
}

/// Adds the product of signed bytes and unsigned bytes to int32 sums.
template <int kSums, int kLeft, int kRight>
FOOTHILL_INLINE void multiply_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

/// Adds the product of bfloat16 pairs to float32 sums. Subnormals count as 0.
template <int kSums, int kLeft, int kRight>
FOOTHILL_INLINE void multiply_pair_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace foothill::FOOTHILL_TARGET
