// Strassen's seven products in place of eight, for int8 on targets that must widen it. In integers
// this is exact, and widened bytes have the bits to spare for its sums. It wins back most of what
// the widening loses to instructions that saturate. A second level is no faster: its additions wait
// for memory.
//
// The planes of the widened operands are just more lines of depth here.

#pragma once

#include "kernels/gemm/isa/register_tile.h"
#include "support/memory.h"

namespace foothill::FOOTHILL_TARGET {

struct ShortArithmetic {
  struct Encoding {
    static constexpr int kPlanes = 1;
  };
  using Sum = Words;
  FOOTHILL_INLINE static Sum step(Sum sum, Words left, Words right) {
    return sum + dot_pairs(as<Shorts>(left), as<Shorts>(right));
  }
  FOOTHILL_INLINE static Words total(Sum sum) { return sum; }
};

/// A signed sum of quarters of a matrix.
struct Combination {
  struct Term {
    int row;
    int column;
    int sign;
  };
  int count = 0;
  Term terms[2] = {};
};

/// `left` times `right` is added to each term of `out`.
struct StrassenProduct {
  Combination left;
  Combination right;
  Combination out;
};

inline constexpr StrassenProduct kStrassen[7] = {
    {{2, {{0, 0, 1}, {1, 1, 1}}}, {2, {{0, 0, 1}, {1, 1, 1}}}, {2, {{0, 0, 1}, {1, 1, 1}}}},
    {{2, {{1, 0, 1}, {1, 1, 1}}}, {1, {{0, 0, 1}}}, {2, {{1, 0, 1}, {1, 1, -1}}}},
    {{1, {{0, 0, 1}}}, {2, {{0, 1, 1}, {1, 1, -1}}}, {2, {{0, 1, 1}, {1, 1, 1}}}},
    {{1, {{1, 1, 1}}}, {2, {{1, 0, 1}, {0, 0, -1}}}, {2, {{0, 0, 1}, {1, 0, 1}}}},
    {{2, {{0, 0, 1}, {0, 1, 1}}}, {1, {{1, 1, 1}}}, {2, {{0, 0, -1}, {0, 1, 1}}}},
    {{2, {{1, 0, 1}, {0, 0, -1}}}, {2, {{0, 0, 1}, {0, 1, 1}}}, {1, {{1, 1, 1}}}},
    {{2, {{0, 1, 1}, {1, 1, -1}}}, {2, {{1, 0, 1}, {1, 1, 1}}}, {1, {{0, 0, 1}}}}};

/// One block, cut in half along each axis. Whatever lies past its edges counts as 0.
class StrassenBlock {
 public:
  explicit StrassenBlock(const Block& block)
      : block_(block),
        all_lines_(2 * padded_words<ByteWords<2>>(block.depth) / kLineWords),
        all_columns_(round_up(block.sums.columns, kColumnStep)),
        rows_(ceil_div(block.sums.rows, 2)),
        lines_(ceil_div(all_lines_, 2)),
        columns_(piece_size(all_columns_, 2, kColumnStep)),
        memory_(lines_ * kLineBytes * (kTileRows + columns_)),
        left_(memory_.data()),
        right_{left_ + lines_ * kTileRows * kLineBytes, lines_ * kSquareBytes} {}

  void add(const StrassenProduct& product) const {
    combine_right(product.right);
    for (std::int64_t row = 0; row < rows_; row += kTileRows) {
      const std::int64_t rows = smaller(rows_ - row, kTileRows);
      for (std::int64_t r = 0; r < rows; ++r)
        combine_left(product.left, row + r, left_ + r * kLineBytes);
      with_rows<kTileRows>(rows, [&]<int kRows> { multiply<kRows>(product, row); });
    }
  }

 private:
  static constexpr std::int64_t kColumnStep = larger(kTileColumns, kPanelColumns);

  /// A run of lines that is a term of a sum.
  struct Run {
    const std::byte* data;
    std::int64_t lines;
    std::int16_t sign;
  };

  /// Writes `lines` pieces of kBytes, `stride` apart in the runs and in `out`.
  template <std::int64_t kBytes>
  FOOTHILL_INLINE void combine(const Run* runs, int count, std::int64_t stride,
                               std::byte* out) const {
    std::int64_t shortest = count == 0 ? 0 : lines_;
    for (int i = 0; i < count; ++i) shortest = smaller(shortest, runs[i].lines);
    with_constant<1, 2>(count, [&]<int kCount> {
      const Run first = runs[0];
      const Run second = runs[kCount - 1];
      for (std::int64_t line = 0; line < shortest * stride; line += stride) {
        for (std::int64_t at = line; at < line + kBytes; at += kVectorBytes) {
          Shorts sum = load<Shorts>(first.data + at) * first.sign;
          if constexpr (kCount == 2) sum += load<Shorts>(second.data + at) * second.sign;
          store(out + at, sum);
        }
      }
    });
    for (std::int64_t line = shortest; line < lines_; ++line) {
      for (std::int64_t at = line * stride; at < line * stride + kBytes; at += kVectorBytes) {
        Shorts sum{};
        for (int i = 0; i < count; ++i) {
          if (line < runs[i].lines) sum += load<Shorts>(runs[i].data + at) * runs[i].sign;
        }
        store(out + at, sum);
      }
    }
  }

  Run run_of(const std::byte* first, std::int64_t stride, int part, int sign) const {
    return {first + part * lines_ * stride, larger(all_lines_ - part * lines_, 0),
            static_cast<std::int16_t>(sign)};
  }

  void combine_left(const Combination& sum, std::int64_t row, std::byte* out) const {
    constexpr std::int64_t kStride = kTileRows * kLineBytes;
    Run runs[2];
    int count = 0;
    for (int i = 0; i < sum.count; ++i) {
      const auto [part, depth, sign] = sum.terms[i];
      if (part * rows_ + row >= block_.sums.rows) continue;
      runs[count++] =
          run_of(left_row(block_.left, kTileRows, part * rows_ + row), kStride, depth, sign);
    }
    combine<kLineBytes>(runs, count, kStride, out);
  }

  void combine_right(const Combination& sum) const {
    for (std::int64_t column = 0; column < columns_; column += kPanelColumns) {
      Run runs[2];
      int count = 0;
      for (int i = 0; i < sum.count; ++i) {
        const auto [depth, part, sign] = sum.terms[i];
        if (part * columns_ + column >= all_columns_) continue;
        runs[count++] =
            run_of(right_column(block_.right, part * columns_ + column), kSquareBytes, depth, sign);
      }
      combine<kSquareBytes>(runs, count, kSquareBytes, right_column(right_, column));
    }
  }

  /// Multiplies a panel of rows, and adds each tile to its places while they are in L1.
  template <int kRows>
  [[gnu::noinline]] void multiply(const StrassenProduct& product, std::int64_t row) const {
    constexpr std::int64_t kTileBytes = kTileColumns * kWordBytes;
    const std::int64_t stride = block_.sums.stride;
    const Combination out = product.out;
    // The next panel's terms come from beyond L2, a share of them during each tile.
    RunFetcher next_left[2];
    for (int i = 0; i < product.left.count; ++i) {
      const auto [part, depth, sign] = product.left.terms[i];
      const std::int64_t panel = (part * rows_ + row + 2 * kTileRows - 1) / kTileRows;
      const std::int64_t size = lines_ * kTileRows * kLineBytes;
      next_left[i] = {block_.left.data + panel * block_.left.stride + depth * size, size,
                      columns_ / kTileColumns};
    }

    for (std::int64_t column = 0; column < columns_; column += kTileColumns) {
      std::byte* places[2];
      for (int i = 0; i < out.count; ++i) {
        places[i] = block_.sums.data + (out.terms[i].row * rows_ + row) * stride +
                    (out.terms[i].column * columns_ + column) * kWordBytes;
        FOOTHILL_UNROLL
        for (int line = 0; line < kRows * kTileBytes; line += kLineBytes) {
          prefetch(places[i], line / kTileBytes * stride + line % kTileBytes);
        }
      }
      for (RunFetcher& fetcher : next_left) fetcher.step();
      Words tile[kRows][kTileVectors];
      Fetcher idle;
      multiply_tile<ShortArithmetic, kRows, false>(
          left_, right_column(right_, column), right_.stride, lines_ * kLineWords,
          reinterpret_cast<std::byte*>(tile), kTileBytes, false, idle);
      for (int i = 0; i < out.count; ++i) {
        const auto [part, column_part, sign] = out.terms[i];
        if (column_part * columns_ + column >= all_columns_) continue;
        const std::int64_t rows = block_.sums.rows - part * rows_ - row;
        const Words flip = splat(sign < 0 ? ~0U : 0U);
        FOOTHILL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (r >= rows) break;
          FOOTHILL_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            std::byte* address = places[i] + r * stride + v * kVectorBytes;
            store(address, load<Words>(address) + ((tile[r][v] ^ flip) - flip));
          }
        }
      }
    }
  }

  const Block& block_;
  std::int64_t all_lines_;
  std::int64_t all_columns_;
  // Of a part.
  std::int64_t rows_;
  std::int64_t lines_;
  std::int64_t columns_;
  Scratch memory_;
  std::byte* left_;
  Panels right_;
};

inline void multiply_by_strassen(const Block& block) {
  const Sums& sums = block.sums;
  for (std::int64_t row = 0; row < sums.rows && !block.accumulate; ++row) {
    std::memset(sums.data + row * sums.stride, 0,
                round_up(sums.columns, kColumnPadding) * kWordBytes);
  }
  const StrassenBlock quarters(block);
  for (const StrassenProduct& product : kStrassen) quarters.add(product);
  if (block.output != nullptr) block.output->finish(*block.output, sums);
}

}  // namespace foothill::FOOTHILL_TARGET
