// int4 by int4 with a third fewer multiplications, for cores that add vectors beside their
// multipliers.
//
// Winograd's inner product takes two words a0, a1 of a row and b0, b1 of a column at once:
//
//   (a0 + b1 + 8) * (a1 + b0)  =  a0 * b0 + a1 * b1  +  (a0 + 8) * a1  +  (b1 + 8) * b0
//
// The last two terms belong to the row and to the column alone, and are taken away. Sums of nibbles
// fit bytes, and the 8 keeps the first factor unsigned, so all of it is exact.

#include "kernels/gemm/isa/register_tile.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

static_assert(kLanes == kPanelColumns);

constexpr std::uint32_t kEights = 0x08080808;
constexpr std::int64_t kNibbleLineDepth = kLineWords * ByteWords<1>::kDepth;

FOOTHILL_INLINE Words add_bytes(Words a, Words b) {
  return as<Words>(as<Vec<std::uint8_t>>(a) + as<Vec<std::uint8_t>>(b));
}

/// The other rows take `a0 * b0 + a1 * (b1 + 8)`, which keeps the multipliers as busy as the
/// adders.
constexpr bool is_paired(int row) { return row % 3 != 0; }

/// Lane r is the term of a panel's row r.
template <int kRows>
FOOTHILL_INLINE Words row_terms(const std::byte* left, std::int64_t lines) {
  Words terms[kLanes] = {};
  for (std::int64_t line = 0; line < lines; ++line, left += kTileRows * kLineBytes) {
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto words = load<Words>(left + r * kLineBytes);
      const auto odd_words = as<Words>(as<Vec<std::uint64_t>>(words) >> 32);
      const Words factors = add_bytes(is_paired(r) ? words : Words{}, splat(kEights));
      terms[r] = dot_byte_quads(terms[r], factors, odd_words);
    }
  }
  return reduce_each(terms, kAdd);
}

/// The terms of a panel's columns.
FOOTHILL_INLINE Words column_terms(const std::byte* right, std::int64_t lines) {
  constexpr int kChains = 4;
  Words terms[kChains] = {};
  for (std::int64_t word = 0; word < lines * kLineWords; word += 2 * kChains) {
    FOOTHILL_UNROLL
    for (Words& term : terms) {
      term = dot_byte_quads(term, load<Words>(right + kLineBytes) + kEights, load<Words>(right));
      right += 2 * kLineBytes;
    }
  }
  return terms[0] + terms[1] + terms[2] + terms[3];
}

template <int kRows>
FOOTHILL_INLINE void add_word_pairs(Words (&sums)[kRows][kTileVectors], const std::byte* left,
                                    const std::byte* right, std::int64_t panel_stride) {
  Words even[kTileVectors];
  Words odd[kTileVectors];
  FOOTHILL_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    even[v] = load<Words>(right + v * panel_stride);
    odd[v] = load<Words>(right + v * panel_stride + kLineBytes) + kEights;
    pin(even[v]);
    pin(odd[v]);
  }
  FOOTHILL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Words first = splat(load<std::uint32_t>(left + r * kLineBytes));
    const Words second = splat(load<std::uint32_t>(left + r * kLineBytes + kWordBytes));
    FOOTHILL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Words& sum = sums[r][v];
      sum = is_paired(r) ? dot_byte_quads(sum, add_bytes(first, odd[v]), add_bytes(second, even[v]))
                         : dot_byte_quads(dot_byte_quads(sum, even[v], first), odd[v], second);
      pin(sum);
    }
  }
}

/// `of_columns` holds the terms of the block's columns.
template <int kRows>
[[gnu::noinline]] void multiply_paired_strip(const Block& block, const Words* of_columns,
                                             const std::byte* left, std::byte* out,
                                             Fetcher& shared_fetcher) {
  const std::int64_t lines = ceil_div(block.depth, kNibbleLineDepth);
  std::uint32_t of_rows[kLanes];
  store(of_rows, row_terms<kRows>(left, lines));
  const std::int64_t stride = block.sums.stride;
  const bool accumulate = block.accumulate;
  Fetcher fetcher = shared_fetcher;
  for (std::int64_t column = 0; column < block.sums.columns; column += kTileColumns) {
    Words sums[kRows][kTileVectors] = {};
    const std::byte* right = right_column(block.right, column);
    for (std::int64_t line = 0; line < lines; ++line) {
      fetcher.step();
      for (int word = 0; word < kLineWords; word += 2, right += 2 * kLineBytes) {
        add_word_pairs(sums, left + line * kTileRows * kLineBytes + word * kWordBytes, right,
                       block.right.stride);
      }
    }
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FOOTHILL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        std::byte* address = out + r * stride + (column + v * kLanes) * kWordBytes;
        Words total = sums[r][v] - of_rows[r];
        if (is_paired(r)) total -= of_columns[column / kLanes + v];
        if (accumulate) total += load<Words>(address);
        store(address, total);
      }
    }
  }
  shared_fetcher = fetcher;
}

void multiply_by_winograd(const Block& block) {
  Words of_columns[kMaxBlockColumns / kLanes];
  for (std::int64_t i = 0; i < round_up(block.sums.columns, kTileColumns) / kLanes; ++i) {
    of_columns[i] = column_terms(right_column(block.right, i * kLanes),
                                 ceil_div(block.depth, kNibbleLineDepth));
  }
  for_each_strip(block, kNibbleLineDepth,
                 [&]<int kRows>(const std::byte* left, std::byte* out, Fetcher& fetcher) {
                   multiply_paired_strip<kRows>(block, of_columns, left, out, fetcher);
                 });
}

}  // namespace

/// Keeps the packing of the VNNI kernel, which must be in the table.
void install_amd_winograd(KernelTable& table) {
  table.gemm.int4_by_int4.tiled.multiply = multiply_by_winograd;
}

}  // namespace foothill::FOOTHILL_TARGET
