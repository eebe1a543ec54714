#pragma once

#include "kernels/simd/tile_instructions.h"

namespace foothill::FOOTHILL_TARGET {

/// Makes all eight tiles 16 rows of 64 bytes. oneDNN remembers each thread's configuration and
/// does not load it again, so the old one is put back at the end.
class TileScope {
 public:
  TileScope() {
    static constexpr Configuration kOurs{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    store_tile_configuration(saved_);
    nested_ = _mm512_cmpneq_epi32_mask(load<__m512i>(&saved_), load<__m512i>(&kOurs)) == 0;
    if (!nested_) load_tile_configuration(kOurs);
  }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
  ~TileScope() {
    if (nested_) return;
    if (saved_.palette == 0) {
      release_tiles();
    } else {
      load_tile_configuration(saved_);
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

}  // namespace foothill::FOOTHILL_TARGET
