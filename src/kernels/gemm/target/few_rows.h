// The microkernel for a few rows. Each element of the right operand is used so seldom that packing
// it would cost more than the product, so it is unpacked in registers as it streams from memory.

#pragma once

#include "kernels/gemm/target/register_tile.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kFewRows = 4;

/// Up to kFewRows rows of a product.
struct FewRows {
  const std::byte* left;
  std::int64_t left_stride;
  Source right;
  Sums sums;
  bool accumulate;
  GroupScales scales;
};

/// Source rows that one pass over the sums takes. More would evict each other from L1, whose
/// eight ways they share when their stride is a power of two.
inline constexpr int kRowsPerPass = 8;

/// Adds kRowsPerPass rows of kRepeat groups of columns to their sums.
template <class Arithmetic, DType kType, int kRows, int kRepeat>
FOOTHILL_INLINE void add_across(const FewRows& job, std::int64_t step, std::int64_t column) {
  using Encoding = typename Arithmetic::Encoding;
  using Sum = typename Arithmetic::Sum;
  constexpr int kGroup = Encoding::template kGroup<kType>;
  constexpr int kVectors = kRepeat * kGroup;
  const Source& right = job.right;
  const std::byte* corner = right.data + step * right.stride + (column * bits(kType) >> 3);
  const Patch<kType, kRowsPerPass, kVectors * kLanes> patch(
      corner, right.stride, right.depth - step, right.lanes - column);
  const std::int64_t ahead = (right.stride < 1024 ? 4 : 1) * kRowsPerPass * right.stride;
  FOOTHILL_UNROLL
  for (int i = 0; i < kRowsPerPass; ++i) {
    FOOTHILL_UNROLL
    for (int line = 0; line < decltype(patch)::kRunBytes; line += kLineBytes) {
      prefetch<2>(corner, ahead + i * right.stride + line);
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
        const Words factor = splat(
            load<std::uint32_t>(left + r * job.left_stride + p * kLineBytes + word * kWordBytes));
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
  for (std::int64_t step = 0; step < job.right.depth; step += kRowsPerPass) {
    std::int64_t column = 0;
    if constexpr (kRepeat > 1) {
      for (; column + kRepeat * kWidth <= job.right.lanes; column += kRepeat * kWidth) {
        add_across<Arithmetic, kType, kRows, kRepeat>(job, step, column);
      }
    }
    for (; column < columns; column += kWidth) {
      add_across<Arithmetic, kType, kRows, 1>(job, step, column);
    }
  }
  // Such sums cannot be added to later, which is why the kernel takes the whole depth at once.
  if constexpr (kGroup > 1) {
    for (int r = 0; r < kRows; ++r) {
      auto* groups = reinterpret_cast<Words(*)[kGroup]>(job.sums.data + r * job.sums.stride);
      for (std::int64_t i = 0; i < columns / kWidth; ++i) Encoding::order(groups[i]);
    }
  }
}

/// Unreduced dot products of kRows rows and kColumns columns: `out[r * out_stride + c]`.
template <class Arithmetic, DType kType, int kRows, int kColumns>
FOOTHILL_INLINE void dot_columns(const FewRows& job, std::int64_t column,
                                 typename Arithmetic::Sum* out, int out_stride) {
  using Encoding = typename Arithmetic::Encoding;
  constexpr int kStep = kLanes * Encoding::kDepth;
  const Source& right = job.right;
  const std::int64_t ahead = (right.stride < 1024 ? 32 : kColumns) * right.stride;
  const std::byte* rows[kRows];
  const std::byte* columns[kColumns];
  // Past the edge, the last row or column is read again and its sums are never used.
  FOOTHILL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = job.left + smaller(r, job.sums.rows - 1) * job.left_stride;
  }
  FOOTHILL_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    columns[c] = right.data + smaller(column + c, right.lanes - 1) * right.stride;
  }

  // Narrow elements take several vectors to a cache line, and one prefetch is enough for them.
  constexpr int kRun = Encoding::kIsInteger ? kStep : 32;
  constexpr bool kScaled = !Encoding::kIsInteger && !is_float(kType);
  typename Arithmetic::Sum sums[kRows][kColumns];
  typename Arithmetic::Sum totals[kRows][kColumns] = {};
  const auto add = [&](std::int64_t step, int within,
                       std::int64_t length) __attribute__((always_inline)) {
    FOOTHILL_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const std::byte* address = columns[c] + (step * bits(kType) >> 3) + bytes(kType, within);
      if (bytes(kType, within) % kLineBytes == 0) prefetch<2>(address, ahead);
      const Patch<kType, 1, kStep> patch(address, 0, 1, length);
      Words planes[Encoding::kPlanes];
      Encoding::template along<kType, Side::kRight>(patch.data, planes);
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * Encoding::kPlanes; ++i) {
        const int r = i / Encoding::kPlanes;
        const int p = i % Encoding::kPlanes;
        const std::int64_t word =
            left_word<Encoding>(1, step / Encoding::kDepth, p) + within * kWordBytes;
        sums[r][c] = Arithmetic::step(sums[r][c], load<Words>(rows[r] + word), planes[p]);
      }
    }
  };
  const float* scales = kScaled ? job.scales.data + column : nullptr;
  for (std::int64_t step = 0; step < right.depth;) {
    const std::int64_t end = kScaled ? smaller(step + job.scales.size, right.depth) : right.depth;
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i)
      sums[i / kColumns][i % kColumns] = typename Arithmetic::Sum{};
    for (; step + kRun <= end; step += kRun) {
      FOOTHILL_UNROLL
      for (int within = 0; within < kRun; within += kStep) add(step, within, kStep);
    }
    for (; step < end; step += kStep) add(step, 0, end - step);
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      auto& total = totals[i / kColumns][i % kColumns];
      const auto sum = sums[i / kColumns][i % kColumns];
      if constexpr (kScaled) {
        total = multiply_add(sum, splat(scales[i % kColumns]), total);
      } else {
        total = sum;
      }
    }
    if constexpr (kScaled) scales += job.scales.stride;
  }
  FOOTHILL_UNROLL
  for (int i = 0; i < kRows * kColumns; ++i) {
    out[i / kColumns * out_stride + i % kColumns] = totals[i / kColumns][i % kColumns];
  }
}

/// For a right operand whose columns are contiguous: dot products, reduced kLanes at a time.
template <class Arithmetic, DType kType, int kRows>
[[gnu::noinline]] void multiply_along(const FewRows job) {
  using Sum = typename Arithmetic::Sum;
  constexpr int kColumns = kLanes / kRows;
  constexpr int kTogether = smaller(kColumns, 4);
  for (std::int64_t column = 0; column < job.right.lanes; column += kColumns) {
    Sum products[kLanes];
    for (int c = 0; c < kColumns; c += kTogether) {
      dot_columns<Arithmetic, kType, kRows, kTogether>(job, column + c, products + c, kColumns);
    }
    const Sum sums = reduce_each(products, kAdd);
    using Row = Vec<std::remove_cvref_t<decltype(sums[0])>, kColumns>;
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r >= job.sums.rows) break;
      std::byte* out = job.sums.data + r * job.sums.stride + column * kWordBytes;
      const Row row = load<Row>(reinterpret_cast<const std::byte*>(&sums) + r * sizeof(Row));
      store(out, job.accumulate ? row + load<Row>(out) : row);
    }
  }
}

template <class Arithmetic, DType... kTypes>
void multiply_few_rows(const Block& block) {
  const Matrix& view = block.right_view;
  const bool across = view.column_stride == 1;
  FewRows job{
      block.left.data,
      block.left.stride,
      {static_cast<const std::byte*>(view.data),
       bytes(view.dtype, across ? view.row_stride : view.column_stride), view.columns, view.rows},
      block.sums,
      block.accumulate,
      block.scales};
  for (std::int64_t row = 0; row < block.sums.rows; row += kFewRows) {
    job.sums.rows = smaller(block.sums.rows - row, kFewRows);
    with_constant<kTypes...>(view.dtype, [&]<DType kType> {
      with_rows<kFewRows>(job.sums.rows, [&]<int kRows> {
        constexpr int kEvenRows = kRows == 3 ? 4 : kRows;
        (across ? multiply_across<Arithmetic, kType, kRows>
                : multiply_along<Arithmetic, kType, kEvenRows>)(job);
      });
    });
    if (block.output != nullptr) block.output->finish(*block.output, job.sums);
    job.left += kFewRows * job.left_stride;
    job.sums.row += kFewRows;
    job.sums.data += kFewRows * job.sums.stride;
  }
}

/// Reads right operands of the types kTypes. `speed` is in multiply-adds per lane and cycle.
template <class Arithmetic, DType... kTypes>
constexpr Microkernel few_rows_kernel(double speed) {
  using Encoding = typename Arithmetic::Encoding;
  return {.rows = 1,
          .columns = (kLanes * ... * Encoding::template kGroup<kTypes>),
          .line_depth = kLineWords * Encoding::kDepth,
          .planes = Encoding::kPlanes,
          .most_depth = INT64_MAX / 2,
          .most_rows = kFewRows,
          .speed = speed * kLanes,
          .pack_left = pack_left<Encoding, 1>,
          .multiply = multiply_few_rows<Arithmetic, kTypes...>};
}

}  // namespace foothill::FOOTHILL_TARGET
