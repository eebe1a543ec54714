// Takes the place of the header of this name in src/.

#pragma once

#include <bit>

#include "amx_model/tile_unit.h"
#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

template <class Configuration>
void load_tile_configuration(const Configuration& configuration) {
  test::TileUnit::of_this_thread().ldtilecfg(std::bit_cast<test::TileConfiguration>(configuration));
}

template <class Configuration>
void store_tile_configuration(Configuration& configuration) {
  configuration = std::bit_cast<Configuration>(test::TileUnit::of_this_thread().sttilecfg());
}

inline void release_tiles() { test::TileUnit::of_this_thread().tilerelease(); }

template <int kTile>
void zero_tile() {
  test::TileUnit::of_this_thread().tilezero(kTile);
}

template <int kTile>
void load_tile(const void* address, std::int64_t stride) {
  test::TileUnit::of_this_thread().tileloadd(kTile, address, stride);
}

template <int kTile>
void stream_tile(const void* address, std::int64_t stride) {
  load_tile<kTile>(address, stride);
}

template <int kTile>
void store_tile(void* address, std::int64_t stride) {
  test::TileUnit::of_this_thread().tilestored(address, stride, kTile);
}

template <int kSums, int kLeft, int kRight>
void multiply_byte_tiles() {
  test::TileUnit::of_this_thread().tdpbsud(kSums, kLeft, kRight);
}

template <int kSums, int kLeft, int kRight>
void multiply_pair_tiles() {
  test::TileUnit::of_this_thread().tdpbf16ps(kSums, kLeft, kRight);
}

}  // namespace foothill::FOOTHILL_TARGET
