// Integer microkernels for a batch of decoding steps: too many rows to unpack the right operand for
// every four of them, and too few to repay packing it.

#pragma once

#include "kernels/gemm/isa/few_rows.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kBatchRows = 32;
inline constexpr bool kWideTiles = kTileRows * kTileVectors > 12;

/// The most steps that an Arithmetic's sums can take before total() must widen them.
template <class Arithmetic>
inline constexpr std::int64_t kMaxSteps = [] {
  if constexpr (requires { Arithmetic::kMaxWords; }) {
    return Arithmetic::kMaxWords;
  } else {
    return INT32_MAX;
  }
}();

/// Calls `body.operator()<height>(row)` for the fewest tiles of up to kMaxRows, all nearly as high.
template <int kMaxRows, class Body>
FOOTHILL_INLINE void for_each_even_tile(std::int64_t rows, const Body& body) {
  for (std::int64_t tiles = ceil_div(rows, kMaxRows), row = 0; tiles > 0; --tiles) {
    with_rows<kMaxRows>(tiles == 1 ? rows - row : ceil_div(rows - row, tiles), [&]<int kRows> {
      body.template operator()<kRows>(row);
      row += kRows;
    });
  }
}

// Contiguous rows on the right: a piece is unpacked into L1, and every row passes over it. Its
// columns stay shuffled, and only the finished sums are put in order.

inline constexpr std::int64_t kPieceWords = 32;

/// `piece` has kGroup vectors for each of `steps` words of the left rows.
template <class Arithmetic, int kGroup, int kRows>
[[gnu::noinline]] void multiply_piece(const std::byte* left, std::int64_t left_stride,
                                      const Words* piece, std::int64_t steps, std::byte* out,
                                      std::int64_t out_stride) {
  constexpr int kVectors = kRows <= 2 || kWideTiles ? 4 : 2;
  constexpr int kUnroll = 4;
  for (int first = 0; first < kGroup; first += kVectors) {
    for (std::int64_t step = 0; step < steps;) {
      typename Arithmetic::Sum sums[kRows][kVectors] = {};
      for (const auto end = smaller(step + kMaxSteps<Arithmetic>, steps); step < end;
           step += kUnroll) {
        FOOTHILL_UNROLL
        for (int i = 0; i < kUnroll; ++i) {
          Words columns[kVectors];
          FOOTHILL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            columns[v] = piece[(step + i) * kGroup + first + v];
            pin(columns[v]);
          }
          FOOTHILL_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Words word =
                splat(load<std::uint32_t>(left + r * left_stride + (step + i) * kWordBytes));
            FOOTHILL_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = Arithmetic::step(sums[r][v], word, columns[v]);
              pin(sums[r][v]);
            }
          }
        }
      }
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        std::byte* total = out + i / kVectors * out_stride + (first + i % kVectors) * kVectorBytes;
        store(total, load<Words>(total) + Arithmetic::total(sums[i / kVectors][i % kVectors]));
      }
    }
  }
}

/// Unpacks `words` words of a group of columns, in the order of a left row's words.
template <class Encoding, DType kType>
[[gnu::noinline]] void unpack_piece(const Source right, std::int64_t words, Words* piece,
                                    Fetcher& shared_fetcher) {
  constexpr int kGroup = Encoding::template kGroup<kType>;
  Fetcher fetcher = shared_fetcher;
  for (std::int64_t word = 0; word < words; ++word) {
    fetcher.step();
    const Patch<kType, Encoding::kDepth, kGroup * kLanes> patch(
        right.data + word * Encoding::kDepth * right.stride, right.stride,
        right.depth - word * Encoding::kDepth, right.lanes);
    Words planes[Encoding::kPlanes][kGroup];
    Encoding::template across<kType, Side::kRight>(patch.data, patch.stride, planes);
    FOOTHILL_UNROLL
    for (int i = 0; i < Encoding::kPlanes * kGroup; ++i) {
      piece[left_word<Encoding>(1, word, i / kGroup) / kWordBytes * kGroup + i % kGroup] =
          planes[i / kGroup][i % kGroup];
    }
  }
  shared_fetcher = fetcher;
}

/// Takes the whole depth at once.
template <class Arithmetic, DType kType>
void multiply_pieces(const Block& block) {
  using Encoding = typename Arithmetic::Encoding;
  constexpr int kGroup = Encoding::template kGroup<kType>;
  constexpr std::int64_t kWidth = kGroup * kLanes;
  constexpr std::int64_t kDepth = kPieceWords * Encoding::kDepth;
  const Matrix& view = block.right_view;
  const Sums& sums = block.sums;
  const std::int64_t stride = bytes(kType, view.row_stride);
  const std::int64_t groups = ceil_div(view.columns, kWidth);
  for (std::int64_t row = 0; row < sums.rows; ++row) {
    std::memset(sums.data + row * sums.stride, 0, groups * kWidth * kWordBytes);
  }
  Words piece[kPieceWords * Encoding::kPlanes * kGroup];
  for (std::int64_t step = 0; step < view.rows; step += kDepth) {
    const auto* band = static_cast<const std::byte*>(view.data) + step * stride;
    const std::int64_t words = padded_words<Encoding>(smaller(view.rows - step, kDepth));
    const std::byte* left = block.left.data + left_word<Encoding>(1, step / Encoding::kDepth, 0);
    // Past the end too: that is where the next group of the depth lies, if the caller has one.
    Fetcher fetcher({band + kDepth * stride, kType, kDepth, view.columns, view.row_stride},
                    groups * kPieceWords);
    for (std::int64_t column = 0; column < view.columns; column += kWidth) {
      unpack_piece<Encoding, kType>(
          {band + bytes(kType, column), stride, view.columns - column, view.rows - step}, words,
          piece, fetcher);
      for_each_even_tile<6>(sums.rows, [&]<int kRows>(std::int64_t row) {
        multiply_piece<Arithmetic, kGroup, kRows>(
            left + row * block.left.stride, block.left.stride, piece, words * Encoding::kPlanes,
            sums.data + row * sums.stride + column * kWordBytes, sums.stride);
      });
    }
  }
  for (std::int64_t row = 0; row < sums.rows; ++row) {
    auto* shuffled = reinterpret_cast<Words(*)[kGroup]>(sums.data + row * sums.stride);
    for (std::int64_t i = 0; i < groups; ++i) Encoding::order(shuffled[i]);
  }
  if (block.output != nullptr) block.output->finish(*block.output, sums);
}

/// A direct kernel that takes pieces where they pay. `Single` is the Arithmetic elsewhere, and its
/// sums must never need widening.
template <class Arithmetic, class Single, DType kType>
constexpr Microkernel batch_kernel(double speed) {
  Microkernel kernel = direct_kernel<Single, kType>(speed);
  kernel.max_rows = kBatchRows;
  kernel.multiply = [](const Block& block) {
    // Bytes cost so little to unpack that it takes more rows to repay storing them.
    if (block.right_view.column_stride == 1 && block.sums.rows > (kType == DType::kInt4 ? 1 : 3)) {
      return multiply_pieces<Arithmetic, kType>(block);
    }
    multiply_few_rows<Single, Reads::kEitherOrder, kType>(block);
  };
  return kernel;
}

// Contiguous columns on the right: dot products. A stretch of a few rows stays in L1, and a band of
// columns streams past it from L2.

/// Eight steps to a word, as two planes of bytes: the even and the odd ones. Nibbles part that way
/// with a shift and two masks, and so it is the left operand that is shuffled.
struct NibblePlanes {
  static constexpr int kDepth = 8;
  static constexpr int kPlanes = 2;

  template <DType kType, Side kSide>
    requires(kType == DType::kInt4 && kSide == Side::kRight)
  FOOTHILL_INLINE static void along(const std::byte* in, Words (&out)[kPlanes]) {
    const Words offset = load<Words>(in) ^ 0x88888888;
    out[0] = offset & 0x0F0F0F0F;
    out[1] = offset >> 4 & 0x0F0F0F0F;
  }

  template <int kParity>
  struct EveryOther {
    static constexpr int source(int lane) { return 2 * lane + kParity; }
  };

  static void pack_rows(const Matrix& left, Panels out, std::int32_t* row_sums) {
    pack_left<ByteWords<1>, 1>(left, out, row_sums);
    const std::int64_t packed = round_up(left.columns, kLineBytes);
    for (std::int64_t row = 0; row < left.rows; ++row) {
      std::byte* bytes = out.data + row * out.stride;
      std::memset(bytes + packed, 0, packed % (2 * kLineBytes));
      for (std::byte* lines = bytes; lines < bytes + packed; lines += 2 * kLineBytes) {
        Words steps[2 * kLineWords / kLanes];
        std::memcpy(steps, lines, sizeof steps);
        FOOTHILL_UNROLL
        for (int i = 0; i < kLineWords / kLanes; ++i) {
          store(lines + i * kVectorBytes,
                shuffle<std::uint8_t, EveryOther<0>>(steps[2 * i], steps[2 * i + 1]));
          store(lines + kLineBytes + i * kVectorBytes,
                shuffle<std::uint8_t, EveryOther<1>>(steps[2 * i], steps[2 * i + 1]));
        }
      }
    }
  }
};

/// Adds the products of kRows rows with all columns of `right`, which is whole lines deep.
template <class Arithmetic, class Encoding, DType kType, int kRows>
[[gnu::noinline]] void dot_band(const std::byte* left, std::int64_t left_stride, const Source right,
                                std::byte* out, std::int64_t out_stride, std::int64_t ahead) {
  constexpr int kColumns = kRows <= 2 || kWideTiles ? 4 : 2;
  constexpr int kCount = kRows * kColumns;
  const std::int64_t length = bytes(kType, right.depth);
  for (std::int64_t column = 0; column < right.lanes; column += kColumns) {
    // Past the edge, the last column is read again and its sums are never used.
    const std::byte* columns[kColumns];
    FOOTHILL_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      columns[c] = right.data + smaller(column + c, right.lanes - 1) * right.stride;
    }
    typename Arithmetic::Sum sums[kRows][kColumns] = {};
    const std::byte* rows = left;
    for (std::int64_t at = 0; at < length;
         at += kLineBytes, rows += Encoding::kPlanes * kLineBytes) {
      FOOTHILL_UNROLL
      for (int c = 0; c < kColumns; ++c) prefetch<2>(columns[c] + at, ahead);
      FOOTHILL_UNROLL
      for (int i = 0; i < kLineBytes / kVectorBytes * kColumns / 2; ++i) {
        const int within = i / (kColumns / 2) * kVectorBytes;
        const int c = i % (kColumns / 2) * 2;
        Words planes[2][Encoding::kPlanes];
        Encoding::template along<kType, Side::kRight>(columns[c] + at + within, planes[0]);
        Encoding::template along<kType, Side::kRight>(columns[c + 1] + at + within, planes[1]);
        FOOTHILL_UNROLL
        for (int j = 0; j < Encoding::kPlanes * kRows; ++j) {
          const int p = j / kRows;
          const int r = j % kRows;
          auto factor = load<Words>(rows + r * left_stride + p * kLineBytes + within);
          pin(factor);
          FOOTHILL_UNROLL
          for (int k = 0; k < 2; ++k) {
            sums[r][c + k] = Arithmetic::step(sums[r][c + k], factor, planes[k][p]);
            pin(sums[r][c + k]);
          }
        }
      }
    }
    Words dots[ceil_div(kCount, kLanes)][kLanes] = {};
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      dots[i / kLanes][i % kLanes] = Arithmetic::total(sums[i / kColumns][i % kColumns]);
    }
    std::uint32_t totals[round_up(kCount, kLanes)];
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; i += kLanes) store(totals + i, reduce_each(dots[i / kLanes], kAdd));
    using Row = Vec<std::uint32_t, kColumns>;
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      std::byte* total = out + r * out_stride + column * kWordBytes;
      store(total, load<Row>(total) + load<Row>(totals + r * kColumns));
    }
  }
}

/// Takes the whole depth at once.
template <class Arithmetic, class Encoding, DType kType>
void multiply_bands(const Block& block) {
  constexpr std::int64_t kBandColumns = 32;
  constexpr std::int64_t kLineDepth = kLineWords * Encoding::kDepth;
  constexpr int kMaxRows = kWideTiles ? 6 : 5;
  const Matrix& view = block.right_view;
  const Sums& sums = block.sums;
  const std::int64_t stride = bytes(kType, view.column_stride);
  const std::int64_t whole = round_down(view.rows, kLineDepth);
  // 4 KB of each left row, or what the sums can take.
  const std::int64_t stretch = smaller(4096 / kVectorBytes, kMaxSteps<Arithmetic>) /
                               Encoding::kPlanes * kLanes * Encoding::kDepth;
  for (std::int64_t row = 0; row < sums.rows; ++row) {
    std::memset(sums.data + row * sums.stride, 0, round_up(view.columns, 4) * kWordBytes);
  }
  for (std::int64_t column = 0; column < view.columns; column += kBandColumns) {
    const auto* band = static_cast<const std::byte*>(view.data) + column * stride;
    const std::int64_t columns = smaller(view.columns - column, kBandColumns);
    std::byte edge[kBandColumns * kLineBytes];
    if (whole < view.rows) {
      copy_padded(band + bytes(kType, whole), stride, {columns, (view.rows - whole) * bits(kType)},
                  edge, {columns, kLineBytes * 8});
    }
    for_each_even_tile<kMaxRows>(sums.rows, [&]<int kRows>(std::int64_t row) {
      const auto add = [&](std::int64_t step, const Source& right) {
        dot_band<Arithmetic, Encoding, kType, kRows>(
            block.left.data + row * block.left.stride +
                left_word<Encoding>(1, step / Encoding::kDepth, 0),
            block.left.stride, right, sums.data + row * sums.stride + column * kWordBytes,
            sums.stride, (row == 0 ? kBandColumns : 4) * stride);
      };
      for (std::int64_t step = 0; step < whole; step += stretch) {
        add(step, {band + bytes(kType, step), stride, columns, smaller(whole - step, stretch)});
      }
      if (whole < view.rows) add(whole, {edge, kLineBytes, columns, kLineDepth});
    });
  }
  if (block.output != nullptr) block.output->finish(*block.output, sums);
}

/// For long, contiguous columns of kType. `speed` is in multiply-adds per lane and cycle.
template <class Arithmetic, DType kType>
constexpr Microkernel band_kernel(double speed) {
  constexpr bool kNibbles = kType == DType::kInt4;
  using Encoding = std::conditional_t<kNibbles, NibblePlanes, typename Arithmetic::Encoding>;
  return {
      .rows = 1,
      .columns = kColumnPadding,
      .line_depth = kLineWords * Encoding::kDepth,
      .planes = Encoding::kPlanes,
      .max_depth = INT64_MAX / 2,
      .max_dot_rows = kBatchRows,
      .keeps_sums = true,
      .speed = speed * kLanes,
      .pack_left = kNibbles ? NibblePlanes::pack_rows : pack_left<typename Arithmetic::Encoding, 1>,
      .multiply = multiply_bands<Arithmetic, Encoding, kType>};
}

}  // namespace foothill::FOOTHILL_TARGET
