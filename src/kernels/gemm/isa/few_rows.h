// The microkernel for a few rows. Each element of the right operand is used so seldom that packing
// it would cost more than the product, so it is unpacked in registers as it streams from memory.

#pragma once

#include "kernels/gemm/isa/register_tile.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kFewRows = 4;

/// Some rows of a product.
struct FewRows {
  const std::byte* left;
  std::int64_t left_stride;
  Source right;
  Sums sums;
  bool accumulate;
};

/// Neighbouring rows or columns of a right operand would be read by turns within a page, which the
/// hardware's prefetcher does not follow. Floats are taken from far apart, so that each makes a
/// long stream, and are fetched this many bytes ahead.
inline constexpr std::int64_t kStreamAhead = 512;

/// Source rows that one pass over the sums takes. More would evict each other from L1, whose
/// eight ways they share when their stride is a power of two.
inline constexpr int kRowsPerPass = 8;

/// Adds kRowsPerPass rows of kRepeat groups of columns to their sums. Only floats may have a
/// `spacing` of more than one row.
template <class Arithmetic, DType kType, int kRows, int kRepeat>
FOOTHILL_INLINE void add_across(const FewRows& job, std::int64_t step, std::int64_t spacing,
                                std::int64_t column) {
  using Encoding = typename Arithmetic::Encoding;
  using Sum = typename Arithmetic::Sum;
  constexpr int kGroup = Encoding::template kGroup<kType>;
  constexpr int kVectors = kRepeat * kGroup;
  const Source& right = job.right;
  const std::byte* corner = right.data + step * right.stride + (column * bits(kType) >> 3);
  const Patch<kType, kRowsPerPass, kVectors * kLanes> patch(
      corner, spacing * right.stride, right.depth - step, right.lanes - column);
  // Gaps between the rows break the streams, and then a later pass's rows are fetched.
  const std::int64_t next_pass = (spacing > 1 ? 1 : kRowsPerPass) * right.stride;
  const std::int64_t ahead = spacing > 1 && right.stride == right.lanes * (bits(kType) / 8)
                                 ? kStreamAhead
                                 : (right.stride < 1024 ? 4 : 1) * next_pass;
  FOOTHILL_UNROLL
  for (int i = 0; i < kRowsPerPass; ++i) {
    FOOTHILL_UNROLL
    for (int line = 0; line < decltype(patch)::kRunBytes; line += kLineBytes) {
      prefetch<2>(corner, ahead + i * spacing * right.stride + line);
    }
  }

  std::byte* out = job.sums.data + column * kWordBytes;
  const std::byte* left = job.left + left_word<Encoding>(1, step / Encoding::kDepth, 0);
  Sum sums[kRows][kVectors];
  FOOTHILL_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        load<Sum>(out + i / kVectors * job.sums.stride + i % kVectors * kVectorBytes);
  }
  for (int word = 0; word < kRowsPerPass / Encoding::kDepth; ++word) {
    FOOTHILL_UNROLL
    for (int repeat = 0; repeat < kRepeat; ++repeat) {
      Words columns[Encoding::kPlanes][kGroup];
      Encoding::template across<kType, Side::kRight>(patch.data +
                                                         word * Encoding::kDepth * patch.stride +
                                                         bytes(kType, repeat * kGroup * kLanes),
                                                     patch.stride, columns);
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * Encoding::kPlanes; ++i) {
        const int r = i / Encoding::kPlanes;
        const int p = i % Encoding::kPlanes;
        const Words factor = splat(load<std::uint32_t>(left + r * job.left_stride + p * kLineBytes +
                                                       word * spacing * kWordBytes));
        FOOTHILL_UNROLL
        for (int g = 0; g < kGroup; ++g) {
          Sum& sum = sums[r][repeat * kGroup + g];
          sum = Arithmetic::step(sum, factor, columns[p][g]);
        }
      }
    }
  }
  FOOTHILL_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(out + i / kVectors * job.sums.stride + i % kVectors * kVectorBytes,
          sums[i / kVectors][i % kVectors]);
  }
}

/// For a right operand whose rows are contiguous: the sums stay in L1 and take multiples of them.
template <class Arithmetic, DType kType, int kRows>
[[gnu::noinline]] void multiply_across(const FewRows job) {
  using Encoding = typename Arithmetic::Encoding;
  constexpr int kGroup = Encoding::template kGroup<kType>;
  constexpr int kWidth = kGroup * kLanes;
  constexpr int kRepeat = kGroup > 1 ? 1 : kRows <= 2 ? 4 : 2;
  const std::int64_t columns = round_up(job.right.lanes, kWidth);
  for (int r = 0; r < kRows && !job.accumulate; ++r) {
    std::memset(job.sums.data + r * job.sums.stride, 0, columns * kWordBytes);
  }
  const auto add_rows = [&](std::int64_t step,
                            std::int64_t spacing) __attribute__((always_inline)) {
    std::int64_t column = 0;
    if constexpr (kRepeat > 1) {
      for (; column + kRepeat * kWidth <= job.right.lanes; column += kRepeat * kWidth) {
        add_across<Arithmetic, kType, kRows, kRepeat>(job, step, spacing, column);
      }
    }
    for (; column < columns; column += kWidth) {
      add_across<Arithmetic, kType, kRows, 1>(job, step, spacing, column);
    }
  };
  // The spacing orders the sums, so it must not depend on the columns, which threads split. An odd
  // one keeps the streams out of each other's cache sets.
  const bool spreads = is_float(kType) && job.right.depth >= 8 * kRowsPerPass;
  const std::int64_t spacing = spreads ? (job.right.depth / kRowsPerPass - 1) | 1 : 0;
  for (std::int64_t step = 0; step < spacing; ++step) add_rows(step, spacing);
  for (std::int64_t step = spacing * kRowsPerPass; step < job.right.depth; step += kRowsPerPass)
    add_rows(step, 1);
  // Such sums cannot be added to later, which is why the kernel takes the whole depth at once.
  if constexpr (kGroup > 1) {
    for (int r = 0; r < kRows; ++r) {
      auto* groups = reinterpret_cast<Words(*)[kGroup]>(job.sums.data + r * job.sums.stride);
      for (std::int64_t i = 0; i < columns / kWidth; ++i) Encoding::order(groups[i]);
    }
  }
}

/// Contiguous columns are taken this many at a time, by up to kDotRows rows.
inline constexpr int kDotColumns = 4;
inline constexpr int kDotRows = 16;
/// The rows whose sums with four columns fit the registers.
inline constexpr int kDotTileRows = kTileRows * kTileVectors > 12 ? 4 : 3;

/// A stretch of the dot products of some rows with kDotColumns columns.
struct Dots {
  std::int64_t row;
  std::int64_t column;
  std::int64_t spacing;  ///< From one of the columns to the next.
  std::int64_t begin;
  std::int64_t end;
};

/// Adds to the unreduced sums of kRows rows and kColumns columns: `out[r * kDotColumns + c]`.
/// Meanwhile it fetches what lies `ahead` bytes on.
template <class Arithmetic, DType kType, int kRows, int kColumns>
FOOTHILL_INLINE void dot_columns(const FewRows& job, const Dots& dots, std::int64_t ahead,
                                 typename Arithmetic::Sum* out) {
  using Encoding = typename Arithmetic::Encoding;
  using Sum = typename Arithmetic::Sum;
  constexpr int kStep = kLanes * Encoding::kDepth;
  const Source& right = job.right;
  const std::byte* rows[kRows];
  const std::byte* columns[kColumns];
  FOOTHILL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = job.left + (dots.row + r) * job.left_stride;
  }
  // Past the edge, the last column is read again and its sums are never used.
  FOOTHILL_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    columns[c] =
        right.data + smaller(dots.column + c * dots.spacing, right.lanes - 1) * right.stride;
  }

  // Narrow elements take several vectors to a cache line, and one prefetch is enough for them.
  constexpr int kRun = Encoding::kIsInteger ? kStep : 32;
  const auto add = [&](auto& sums, std::int64_t step, int within,
                       std::int64_t length) __attribute__((always_inline)) {
    Words factors[kRows][Encoding::kPlanes];
    FOOTHILL_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const std::byte* address = columns[c] + (step * bits(kType) >> 3) + bytes(kType, within);
      if (bytes(kType, within) % kLineBytes == 0) prefetch<2>(address, ahead);
      const Patch<kType, 1, kStep> patch(address, 0, 1, length);
      Words planes[Encoding::kPlanes];
      Encoding::template along<kType, Side::kRight>(patch.data, planes);
      if constexpr (kRows > 1) pin(planes[0]);
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * Encoding::kPlanes; ++i) {
        const int r = i / Encoding::kPlanes;
        const int p = i % Encoding::kPlanes;
        if (c == 0) {
          factors[r][p] = load<Words>(rows[r] + left_word<Encoding>(1, step / Encoding::kDepth, p) +
                                      within * kWordBytes);
          if constexpr (!Encoding::kIsInteger) pin(factors[r][p]);
        }
        sums[r][c] = Arithmetic::step(sums[r][c], factors[r][p], planes[p]);
        pin(sums[r][c]);
      }
    }
  };
  const auto save = [&](const auto& sums, bool is_first) __attribute__((always_inline)) {
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      Sum& total = out[i / kColumns * kDotColumns + i % kColumns];
      total = (is_first ? Sum{} : total) + sums[i / kColumns][i % kColumns];
    }
  };
  std::int64_t step = dots.begin;
  Sum sums[kRows][kColumns] = {};
  for (; step + kRun <= dots.end; step += kRun) {
    FOOTHILL_UNROLL
    for (int within = 0; within < kRun; within += kStep) add(sums, step, within, kStep);
  }
  save(sums, dots.begin == 0);
  // Padding calls a function, so sums that lived through this would be kept in memory.
  for (; step < dots.end; step += kStep) {
    Sum rest[kRows][kColumns] = {};
    add(rest, step, 0, dots.end - step);
    save(rest, false);
  }
}

template <class Arithmetic, DType kType, int kRows>
[[gnu::noinline]] void dot_panel(const FewRows& job, Dots dots, typename Arithmetic::Sum* out) {
  constexpr int kTogether = kRows > kDotTileRows ? 2 : 4;
  const std::int64_t stride = job.right.stride;
  const std::int64_t ahead =
      dots.spacing > 1 ? kStreamAhead : (stride < 1024 ? 32 : kDotColumns) * stride;
  for (int c = 0; c < kDotColumns; c += kTogether, dots.column += kTogether * dots.spacing) {
    dot_columns<Arithmetic, kType, kRows, kTogether>(job, dots, ahead, out + c);
  }
}

/// For a right operand whose columns are contiguous: dot products, in stretches that stay in L1
/// while every row passes over them.
template <class Arithmetic, DType kType>
void multiply_along(const FewRows& job) {
  using Encoding = typename Arithmetic::Encoding;
  using Sum = typename Arithmetic::Sum;
  const std::int64_t rows = job.sums.rows;
  const std::int64_t depth = job.right.depth;
  const std::int64_t stretch = 1024 * Encoding::kDepth / Encoding::kPlanes;
  Sum products[kDotRows * kDotColumns];
  constexpr int kRowsInVector = kLanes / kDotColumns;
  for (std::int64_t i = rows * kDotColumns; i % kLanes != 0; ++i) products[i] = Sum{};
  const std::int64_t lanes = job.right.lanes;
  const bool spreads = is_float(kType) && job.right.stride >= 512 && lanes > kDotColumns;
  const std::int64_t spacing = spreads ? ceil_div(lanes, kDotColumns) : 1;
  for (std::int64_t column = 0; column < (spreads ? spacing : lanes);
       column += spreads ? 1 : kDotColumns) {
    for (std::int64_t begin = 0; begin < depth; begin += stretch) {
      for (std::int64_t row = 0; row < rows;) {
        const Dots dots{row, column, spacing, begin, smaller(begin + stretch, depth)};
        with_rows<kFewRows>(rows - row > kFewRows ? kDotTileRows : rows - row, [&]<int kRows> {
          dot_panel<Arithmetic, kType, kRows>(job, dots, products + row * kDotColumns);
          row += kRows;
        });
      }
    }
    using Scalar = std::remove_cvref_t<decltype(products[0][0])>;
    using Row = Vec<Scalar, kDotColumns>;
    for (std::int64_t row = 0; row < rows; row += kRowsInVector) {
      const Sum sums =
          reduce_each(reinterpret_cast<const Sum(&)[kLanes]>(products[row * kDotColumns]), kAdd);
      FOOTHILL_UNROLL
      for (int r = 0; r < kRowsInVector; ++r) {
        if (row + r >= rows) break;
        std::byte* out = job.sums.data + (row + r) * job.sums.stride + column * kWordBytes;
        const Row sum = load<Row>(reinterpret_cast<const std::byte*>(&sums) + r * sizeof(Row));
        if (!spreads) {
          store(out, job.accumulate ? sum + load<Row>(out) : sum);
          continue;
        }
        FOOTHILL_UNROLL
        for (int c = 0; c < kDotColumns; ++c, out += spacing * kWordBytes) {
          if (column + c * spacing >= lanes) break;
          store(out, job.accumulate ? sum[c] + load<Scalar>(out) : sum[c]);
        }
      }
    }
  }
}

/// The right operands that a kernel is compiled for.
enum class Reads : std::uint8_t { kEitherOrder, kContiguousColumns };

template <class Arithmetic, Reads kReads, DType... kTypes>
void multiply_few_rows(const Block& block) {
  const Matrix& view = block.right_view;
  const bool across = kReads == Reads::kEitherOrder && view.column_stride == 1;
  const std::int64_t max_rows = across ? kFewRows : kDotRows;
  FewRows job{
      block.left.data,
      block.left.stride,
      {static_cast<const std::byte*>(view.data),
       bytes(view.dtype, across ? view.row_stride : view.column_stride), view.columns, view.rows},
      block.sums,
      block.accumulate};
  for (std::int64_t row = 0; row < block.sums.rows; row += max_rows) {
    job.sums.rows = smaller(block.sums.rows - row, max_rows);
    with_constant<kTypes...>(view.dtype, [&]<DType kType> {
      if (!across) return multiply_along<Arithmetic, kType>(job);
      if constexpr (kReads == Reads::kEitherOrder) {
        with_rows<kFewRows>(job.sums.rows,
                            [&]<int kRows> { multiply_across<Arithmetic, kType, kRows>(job); });
      }
    });
    if (block.output != nullptr) block.output->finish(*block.output, job.sums);
    job.left += max_rows * job.left_stride;
    job.sums.row += max_rows;
    job.sums.data += max_rows * job.sums.stride;
  }
}

/// Reads right operands of the types kTypes. `speed` is in multiply-adds per lane and cycle.
template <class Arithmetic, Reads kReads, DType... kTypes>
constexpr Microkernel few_rows_kernel(double speed) {
  using Encoding = typename Arithmetic::Encoding;
  return {.rows = 1,
          .columns = (kLanes * ... * Encoding::template kGroup<kTypes>),
          .line_depth = kLineWords * Encoding::kDepth,
          .planes = Encoding::kPlanes,
          .max_depth = INT64_MAX / 2,
          .max_rows = kFewRows,
          .max_dot_rows = kDotRows,
          .keeps_sums = true,
          .speed = speed * kLanes,
          .pack_left = pack_left<Encoding, 1>,
          .multiply = multiply_few_rows<Arithmetic, kReads, kTypes...>};
}

template <class Arithmetic, DType... kTypes>
constexpr Microkernel direct_kernel(double speed) {
  return few_rows_kernel<Arithmetic, Reads::kEitherOrder, kTypes...>(speed);
}

}  // namespace foothill::FOOTHILL_TARGET
