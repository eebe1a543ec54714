// The model's own rules. A model that allowed too much would pass kernels that a CPU refuses.

#include "amx_model/tile_unit.h"

#include <gtest/gtest.h>

#include <bit>
#include <vector>

namespace foothill::test {
namespace {

/// Tiles 0, 1 and 2 fit a product of one word of sums, with two words of depth.
constexpr TileConfiguration kDot{.palette = 1, .row_bytes = {4, 8, 4}, .rows = {1, 1, 2}};

using Words = std::array<std::uint32_t, 2>;

std::uint32_t dot(void (TileUnit::*instruction)(int, int, int), std::uint32_t sum, Words left,
                  Words right) {
  TileUnit unit;
  unit.ldtilecfg(kDot);
  unit.tileloadd(0, &sum, 0);
  unit.tileloadd(1, left.data(), 0);
  unit.tileloadd(2, right.data(), 4);
  (unit.*instruction)(0, 1, 2);
  unit.tilestored(&sum, 0, 0);
  return sum;
}

float dot_pairs(float sum, std::array<float, 4> left, std::array<float, 4> right) {
  const auto pair = [](float even, float odd) {
    return std::bit_cast<std::uint32_t>(even) >> 16 | std::bit_cast<std::uint32_t>(odd);
  };
  return std::bit_cast<float>(dot(&TileUnit::tdpbf16ps, std::bit_cast<std::uint32_t>(sum),
                                  {pair(left[0], left[1]), pair(left[2], left[3])},
                                  {pair(right[0], right[1]), pair(right[2], right[3])}));
}

TEST(TileUnit, LeftBytesAreSignedRightBytesAreNotAndSumsWrap) {
  EXPECT_EQ(dot(&TileUnit::tdpbsud, 1000, {0x02FF, 0x03000000}, {0x05FF, 0x07000000}),
            1000 - 255 + 2 * 5 + 3 * 7);
  EXPECT_EQ(dot(&TileUnit::tdpbsud, 0x7FFFFFFF, {1, 0}, {1, 0}), 0x80000000);
}

TEST(TileUnit, PairsRoundToEvenAndFlushSubnormals) {
  EXPECT_EQ(dot_pairs(1, {2, 3, 4, 5}, {6, 7, 8, 9}), 111);
  EXPECT_EQ(dot_pairs(0x1p24F, {1}, {1}), 0x1p24F);
  EXPECT_EQ(dot_pairs(0x1p24F, {1}, {3}), 0x1p24F + 4);
  EXPECT_EQ(dot_pairs(0x1p24F, {1, 1}, {1, 1}), 0x1p24F + 2) << "summed before they are added";
  EXPECT_EQ(dot_pairs(0, {0x1p-130F}, {0x1p100F}), 0) << "a factor";
  EXPECT_EQ(dot_pairs(0, {0x1p-100F}, {0x1p-30F}), 0) << "a result";
  EXPECT_EQ(dot_pairs(0x1p-127F, {0x1p-126F}, {1}), 0x1p-126F) << "the sum so far";
}

TEST(TileUnit, RefusesBadConfigurations) {
  const std::vector<TileConfiguration> bad{{.palette = 2},
                                           {.palette = 1, .reserved = {1}},
                                           {.palette = 1, .row_bytes = {68}, .rows = {1}},
                                           {.palette = 1, .row_bytes = {64}, .rows = {17}},
                                           {.palette = 1, .row_bytes = {64}},
                                           {.palette = 1,
                                            .row_bytes = {4, 4, 4, 4, 4, 4, 4, 4, 4},
                                            .rows = {1, 1, 1, 1, 1, 1, 1, 1, 1}}};
  for (std::size_t i = 0; i < bad.size(); ++i) {
    EXPECT_THROW(TileUnit().ldtilecfg(bad[i]), TileFault) << i;
  }
}

TEST(TileUnit, RefusesTilesThatAreNotConfiguredOrDoNotFit) {
  TileUnit unit;
  Words words{};
  EXPECT_THROW(unit.tilezero(0), TileFault);
  unit.ldtilecfg(kDot);
  EXPECT_THROW(unit.tileloadd(3, words.data(), 0), TileFault);
  EXPECT_THROW(unit.tdpbsud(0, 2, 1), TileFault);
  unit.ldtilecfg({.palette = 1, .row_bytes = {4, 4, 6}, .rows = {1, 1, 1}});
  EXPECT_THROW(unit.tdpbf16ps(0, 1, 1), TileFault);
  EXPECT_THROW(unit.tilestored(words.data(), 0, 2), TileFault);
  unit.tilerelease();
  EXPECT_THROW(unit.tilestored(words.data(), 0, 0), TileFault);
}

TEST(TileUnit, ConfiguringClearsTheTiles) {
  TileUnit unit;
  std::uint32_t word = 7;
  unit.ldtilecfg(kDot);
  unit.tileloadd(0, &word, 0);
  unit.ldtilecfg(kDot);
  unit.tilestored(&word, 0, 0);
  EXPECT_EQ(word, 0);
}

}  // namespace
}  // namespace foothill::test
