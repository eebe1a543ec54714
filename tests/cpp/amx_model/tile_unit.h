// AMX's tile registers and instructions in plain C++, after Intel's Software Developer's Manual.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace foothill::test {

/// Thrown where a CPU would raise #UD or #GP.
struct TileFault : std::logic_error {
  using std::logic_error::logic_error;
};

/// The 64 bytes that LDTILECFG reads.
struct TileConfiguration {
  std::uint8_t palette = 0;
  std::uint8_t start_row = 0;
  std::array<std::uint8_t, 14> reserved{};
  std::array<std::uint16_t, 16> row_bytes{};
  std::array<std::uint8_t, 16> rows{};

  bool operator==(const TileConfiguration&) const = default;
};
static_assert(sizeof(TileConfiguration) == 64);

/// Each method is named for its instruction, and takes the operands in Intel's order.
class TileUnit {
 public:
  static TileUnit& of_this_thread();

  void ldtilecfg(const TileConfiguration& configuration);
  TileConfiguration sttilecfg() const { return configuration_; }
  void tilerelease();
  void tilezero(int tile);
  void tileloadd(int tile, const void* address, std::int64_t stride);
  void tilestored(void* address, std::int64_t stride, int tile);
  void tdpbsud(int sums, int left, int right);
  void tdpbf16ps(int sums, int left, int right);

  /// How many products this unit has done.
  std::int64_t products() const { return products_; }

 private:
  static constexpr int kTiles = 8;
  static constexpr int kMaxRows = 16;
  static constexpr int kMaxWords = 16;
  /// Words outside the configured shape are always 0.
  using Tile = std::array<std::array<std::uint32_t, kMaxWords>, kMaxRows>;

  int rows(int tile) const { return configuration_.rows[tile]; }
  int words(int tile) const { return configuration_.row_bytes[tile] / 4; }
  void require_valid(int tile) const;
  void require_whole_words(int tile) const;
  /// Returns the first row to move.
  int begin_transfer(int tile);
  void begin_product(int sums, int left, int right);

  TileConfiguration configuration_;
  std::array<Tile, kTiles> tiles_{};
  std::int64_t products_ = 0;
};

}  // namespace foothill::test
