// Packing, for any encoding. An operand that lies the "wrong" way is transposed in registers.

#pragma once

#include "kernels/gemm/isa/encodings.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {

/// An operand as lanes by depth.
struct Source {
  const std::byte* data;
  std::int64_t stride;  ///< In bytes, along the axis that is not contiguous.
  std::int64_t lanes;
  std::int64_t depth;
};

template <class Encoding>
FOOTHILL_INLINE std::int64_t padded_words(std::int64_t depth) {
  return round_up(ceil_div(depth, Encoding::kDepth), kLineWords);
}

template <class Encoding, DType kType, Side kSide>
FOOTHILL_INLINE void read_along(const Source& source, std::int64_t lane, std::int64_t word,
                                Words (&out)[Encoding::kPlanes]) {
  const std::int64_t step = word * Encoding::kDepth;
  const Patch<kType, 1, kLanes * Encoding::kDepth> patch(
      source.data + lane * source.stride + (step * bits(kType) >> 3), 0, source.lanes - lane,
      source.depth - step);
  Encoding::template along<kType, kSide>(patch.data, out);
}

template <class Encoding, DType kType, Side kSide, int kGroup>
FOOTHILL_INLINE void read_across(const Source& source, std::int64_t lane, std::int64_t word,
                                 Words (&out)[Encoding::kPlanes][kGroup]) {
  const std::int64_t step = word * Encoding::kDepth;
  const Patch<kType, Encoding::kDepth, kGroup * kLanes> patch(
      source.data + step * source.stride + (lane * bits(kType) >> 3), source.stride,
      source.depth - step, source.lanes - lane);
  Encoding::template across<kType, kSide>(patch.data, patch.stride, out);
  FOOTHILL_UNROLL
  for (int p = 0; p < Encoding::kPlanes; ++p) Encoding::order(out[p]);
}

FOOTHILL_INLINE std::byte* left_row(Panels left, std::int64_t panel_rows, std::int64_t row) {
  return left.data + row / panel_rows * left.stride + row % panel_rows * kLineBytes;
}

FOOTHILL_INLINE std::byte* right_column(Panels right, std::uint64_t column) {
  return right.data + column / kPanelColumns * right.stride + column % kPanelColumns * kWordBytes;
}

template <class Encoding, DType kType>
[[gnu::noinline]] void pack_left_along(const Source source, std::int64_t panel_rows, Panels out,
                                       std::int32_t* row_sums) {
  const std::int64_t words = padded_words<Encoding>(source.depth);
  for (std::int64_t row = 0; row < source.lanes; ++row) {
    std::byte* target = left_row(out, panel_rows, row);
    Words total{};
    for (std::int64_t word = 0; word < words; word += kLanes) {
      Words planes[Encoding::kPlanes];
      read_along<Encoding, kType, Side::kLeft>(source, row, word, planes);
      FOOTHILL_UNROLL
      for (int p = 0; p < Encoding::kPlanes; ++p) {
        store(target + left_word<Encoding>(panel_rows, word, p), planes[p]);
        if constexpr (Encoding::kIsInteger) total += Encoding::total(planes[p]);
      }
    }
    if constexpr (Encoding::kIsInteger) row_sums[row] = as<std::int32_t>(reduce(total, kAdd));
  }
}

template <class Encoding, DType kType>
[[gnu::noinline]] void pack_left_across(const Source source, std::int64_t panel_rows, Panels out,
                                        std::int32_t* row_sums) {
  constexpr int kGroup = Encoding::template kGroup<kType>;
  const std::int64_t words = padded_words<Encoding>(source.depth);
  for (std::int64_t first = 0; first < source.lanes; first += kGroup * kLanes) {
    std::byte* targets[kGroup * kLanes];
    const std::int64_t rows = smaller(source.lanes - first, kGroup * kLanes);
    for (int i = 0; i < rows; ++i) targets[i] = left_row(out, panel_rows, first + i);
    Words totals[kGroup] = {};
    for (std::int64_t word = 0; word < words; word += kLanes) {
      Words read[kLanes][Encoding::kPlanes][kGroup];
      for (int i = 0; i < kLanes; ++i) {
        read_across<Encoding, kType, Side::kLeft>(source, first, word + i, read[i]);
      }
      for (int p = 0; p < Encoding::kPlanes; ++p) {
        for (int g = 0; g < kGroup && g * kLanes < rows; ++g) {
          Words square[kLanes];
          FOOTHILL_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            square[i] = read[i][p][g];
            if constexpr (Encoding::kIsInteger) totals[g] += Encoding::total(square[i]);
          }
          transpose(square);
          const std::int64_t offset = left_word<Encoding>(panel_rows, word, p);
          FOOTHILL_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (g * kLanes + i < rows) store(targets[g * kLanes + i] + offset, square[i]);
          }
        }
      }
    }
    if constexpr (Encoding::kIsInteger) std::memcpy(row_sums + first, totals, rows * kWordBytes);
  }
}

template <class Encoding, DType kType>
[[gnu::noinline]] void pack_right_along(const Source source, Panels out) {
  const std::int64_t words = padded_words<Encoding>(source.depth);
  for (std::int64_t column = 0; column < round_up(source.lanes, kColumnPadding); column += kLanes) {
    std::byte* target = right_column(out, column);
    for (std::int64_t word = 0; word < words; word += kLanes) {
      Words read[kLanes][Encoding::kPlanes];
      const std::int64_t step = word * Encoding::kDepth;
      const std::byte* corner = source.data + column * source.stride + (step * bits(kType) >> 3);
      const Patch<kType, kLanes, kLanes * Encoding::kDepth> patch(
          corner, source.stride, source.lanes - column, source.depth - step);
      FOOTHILL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        prefetch<2>(corner, (kLanes + i) * source.stride);
        Encoding::template along<kType, Side::kRight>(patch.data + i * patch.stride, read[i]);
      }
      for (int p = 0; p < Encoding::kPlanes; ++p) {
        Words square[kLanes];
        FOOTHILL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = read[i][p];
        transpose(square);
        std::byte* lines = target + right_word<Encoding>(word, p);
        FOOTHILL_UNROLL
        for (int i = 0; i < kLanes; ++i) store(lines + i * kLineBytes, square[i]);
      }
    }
  }
}

template <class Encoding, DType kType>
[[gnu::noinline]] void pack_right_across(const Source source, Panels out) {
  constexpr int kGroup = Encoding::template kGroup<kType>;
  // Rows of a block are short and far apart, which the hardware's prefetchers do not follow.
  constexpr int kRowsAhead = 8;
  const std::int64_t words = padded_words<Encoding>(source.depth);
  const std::int64_t columns = round_up(source.lanes, kColumnPadding);
  for (std::int64_t word = 0; word < words; ++word) {
    const std::byte* ahead = source.data + (word * Encoding::kDepth + kRowsAhead) * source.stride;
    for (std::int64_t first = 0; first < columns; first += kGroup * kLanes) {
      FOOTHILL_UNROLL
      for (int i = 0; i < Encoding::kDepth; ++i) {
        prefetch<2>(ahead, i * source.stride + (first * bits(kType) >> 3));
      }
      Words read[Encoding::kPlanes][kGroup];
      read_across<Encoding, kType, Side::kRight>(source, first, word, read);
      FOOTHILL_UNROLL
      for (int g = 0; g < kGroup; ++g) {
        if (g * kLanes >= kColumnPadding && first + g * kLanes >= columns) break;
        std::byte* target = right_column(out, first + g * kLanes);
        FOOTHILL_UNROLL
        for (int p = 0; p < Encoding::kPlanes; ++p) {
          store(target + right_word<Encoding>(word, p), read[p][g]);
        }
      }
    }
  }
}

template <class Encoding, int kPanelRows>
void pack_left(const Matrix& left, Panels out, std::int32_t* row_sums) {
  const bool along = left.column_stride == 1;
  const Source source{static_cast<const std::byte*>(left.data),
                      bytes(left.dtype, along ? left.row_stride : left.column_stride), left.rows,
                      left.columns};
  with_source_type<Encoding>(left.dtype, [&]<DType kType> {
    (along ? pack_left_along<Encoding, kType>
           : pack_left_across<Encoding, kType>)(source, kPanelRows, out, row_sums);
  });
}

template <class Encoding>
void pack_right(const Matrix& right, Panels out) {
  const bool across = right.column_stride == 1;
  const Source source{static_cast<const std::byte*>(right.data),
                      bytes(right.dtype, across ? right.row_stride : right.column_stride),
                      right.columns, right.rows};
  with_source_type<Encoding>(right.dtype, [&]<DType kType> {
    (across ? pack_right_across<Encoding, kType> : pack_right_along<Encoding, kType>)(source, out);
  });
}

}  // namespace foothill::FOOTHILL_TARGET
