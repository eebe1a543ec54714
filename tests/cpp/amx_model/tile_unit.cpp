#include "amx_model/tile_unit.h"

#include <bit>
#include <cstring>
#include <utility>

namespace foothill::test {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw TileFault(fault);
}

/// A subnormal becomes a zero of its sign.
float flushed(float value) {
  const auto word = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((word & 0x7F800000) == 0 ? word & 0x80000000 : word);
}

float even_bfloat16(std::uint32_t pair) { return flushed(std::bit_cast<float>(pair << 16)); }
float odd_bfloat16(std::uint32_t pair) { return flushed(std::bit_cast<float>(pair & 0xFFFF0000)); }

/// In double the product is exact, and the sum has so many spare bits that rounding it twice is the
/// same as rounding it once.
float fused(float a, float b, float sum) {
  return flushed(static_cast<float>(double{a} * double{b} + double{sum}));
}

}  // namespace

TileUnit& TileUnit::of_this_thread() {
  thread_local TileUnit unit;
  return unit;
}

void TileUnit::ldtilecfg(const TileConfiguration& configuration) {
  require(configuration.palette <= 1, "#GP: no such palette");
  if (configuration.palette == 0) return tilerelease();
  require(configuration.reserved == TileConfiguration{}.reserved, "#GP: a reserved byte is set");
  for (int tile = 0; tile < std::ssize(configuration.rows); ++tile) {
    const int height = configuration.rows[tile];
    const int width = configuration.row_bytes[tile];
    require(height <= kMaxRows && width <= 4 * kMaxWords, "#GP: a tile is too large");
    require((height == 0) == (width == 0), "#GP: a tile has only one of rows and columns");
    require(height == 0 || tile < kTiles, "#GP: the palette has eight tiles");
  }
  configuration_ = configuration;
  tiles_ = {};
}

void TileUnit::tilerelease() {
  configuration_ = {};
  tiles_ = {};
}

void TileUnit::require_valid(int tile) const {
  require(configuration_.palette != 0, "#UD: the tiles are not configured");
  require(tile >= 0 && tile < kTiles && rows(tile) != 0, "#UD: the tile is not configured");
}

void TileUnit::require_whole_words(int tile) const {
  require_valid(tile);
  require(configuration_.row_bytes[tile] % 4 == 0, "#UD: a row is not whole words");
}

void TileUnit::tilezero(int tile) {
  require_valid(tile);
  tiles_[tile] = {};
  configuration_.start_row = 0;
}

int TileUnit::begin_transfer(int tile) {
  require_whole_words(tile);
  require(configuration_.start_row < rows(tile), "#UD: start_row is past the tile");
  return std::exchange(configuration_.start_row, 0);
}

void TileUnit::tileloadd(int tile, const void* address, std::int64_t stride) {
  for (int row = begin_transfer(tile); row < rows(tile); ++row) {
    std::memcpy(tiles_[tile][row].data(), static_cast<const std::byte*>(address) + row * stride,
                configuration_.row_bytes[tile]);
  }
}

void TileUnit::tilestored(void* address, std::int64_t stride, int tile) {
  for (int row = begin_transfer(tile); row < rows(tile); ++row) {
    std::memcpy(static_cast<std::byte*>(address) + row * stride, tiles_[tile][row].data(),
                configuration_.row_bytes[tile]);
  }
}

void TileUnit::begin_product(int sums, int left, int right) {
  for (const int tile : {sums, left, right}) require_whole_words(tile);
  require(sums != left && sums != right && left != right, "#UD: two operands are one tile");
  require(rows(sums) == rows(left) && words(sums) == words(right) && words(left) == rows(right),
          "#UD: the shapes do not agree");
  configuration_.start_row = 0;
  ++products_;
}

void TileUnit::tdpbsud(int sums, int left, int right) {
  begin_product(sums, left, right);
  for (int m = 0; m < rows(sums); ++m) {
    auto total = tiles_[sums][m];
    for (int k = 0; k < words(left); ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        const auto factor = static_cast<std::int8_t>(tiles_[left][m][k] >> shift);
        // Unsigned, because the sums wrap around.
        for (int n = 0; n < kMaxWords; ++n)
          total[n] += factor * (tiles_[right][k][n] >> shift & 0xFF);
      }
    }
    tiles_[sums][m] = total;
  }
}

// The even and the odd products are summed apart, and only then added to the tile.
void TileUnit::tdpbf16ps(int sums, int left, int right) {
  begin_product(sums, left, right);
  for (int m = 0; m < rows(sums); ++m) {
    std::array<float, kMaxWords> even{};
    std::array<float, kMaxWords> odd{};
    for (int k = 0; k < words(left); ++k) {
      const std::uint32_t factors = tiles_[left][m][k];
      for (int n = 0; n < kMaxWords; ++n) {
        even[n] = fused(even_bfloat16(factors), even_bfloat16(tiles_[right][k][n]), even[n]);
        odd[n] = fused(odd_bfloat16(factors), odd_bfloat16(tiles_[right][k][n]), odd[n]);
      }
    }
    for (int n = 0; n < words(sums); ++n) {
      std::uint32_t& word = tiles_[sums][m][n];
      const float total = flushed(std::bit_cast<float>(word)) + flushed(even[n] + odd[n]);
      word = std::bit_cast<std::uint32_t>(flushed(total));
    }
  }
}

}  // namespace foothill::test
