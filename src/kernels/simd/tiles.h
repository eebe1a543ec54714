// The AMX tile registers. GCC 12's intrinsics take their numbers as macro text and do not declare
// the memory that they read, so these are in assembly.

#pragma once

#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

/// Makes all eight tiles 16 rows of 64 bytes. oneDNN remembers each thread's configuration and
/// does not load it again, so the old one is put back at the end.
class TileScope {
 public:
  TileScope() {
    static constexpr Configuration kOurs{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0" : "=m"(saved_));
    nested_ = _mm512_cmpneq_epi32_mask(load<__m512i>(&saved_), load<__m512i>(&kOurs)) == 0;
    if (!nested_) asm volatile("ldtilecfg %0" : : "m"(kOurs));
  }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
  ~TileScope() {
    if (nested_) return;
    if (saved_.palette == 0) {
      asm volatile("tilerelease");
    } else {
      asm volatile("ldtilecfg %0" : : "m"(saved_));
    }
  }

 private:
  struct alignas(64) Configuration {
    std::uint8_t palette;
    std::uint8_t start_row;
    std::uint8_t reserved[14];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  Configuration saved_;
  bool nested_;
};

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
