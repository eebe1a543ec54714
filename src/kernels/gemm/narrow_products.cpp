#include "kernels/gemm/narrow_products.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/gemm/nest.h"
#include "kernels/views.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

Output plain_output(const GemmTable& table, const MutableMatrix& sums) {
  return {.finish = table.choose_finish(false, sums.dtype), .matrix = sums};
}

/// Turns back the sums of rows `row` on, which are the columns of `transposed`.
void finish_transposed(const Output& output, const Matrix& transposed, std::int64_t row) {
  constexpr std::int64_t kRows = 32;
  std::array<float, kRows * kColumnPadding> block{};
  for (std::int64_t first = 0; first < transposed.columns; first += kRows) {
    Sums sums = float_sums(block.data(), kColumnPadding, smaller(transposed.columns - first, kRows),
                           transposed.rows);
    sums.row = row + first;
    for (std::int64_t column = 0; column < sums.columns; ++column) {
      const auto* values = reinterpret_cast<const float*>(transposed.at(column, first));
      for (std::int64_t i = 0; i < sums.rows; ++i) block[i * kColumnPadding + column] = values[i];
    }
    output.finish(output, sums);
  }
}

/// Whether most of a tile would be padding.
bool has_few_columns(const GemmFamily& family, const Product& product) {
  constexpr std::int64_t kMinDepth = 32;
  const Matrix& right = product.right;
  const std::int64_t most =
      smaller(family.direct.max_dot_rows, larger(family.direct.max_rows, family.tiled.columns / 2));
  return right.columns <= most && right.rows >= kMinDepth && product.left.rows > right.columns;
}

void run_transposed(const GemmTable& table, const Product& product, const Context& context) {
  constexpr std::int64_t kSlabRows = 16384;
  const Matrix& left = product.left;
  const std::int64_t n = product.right.columns;
  const std::int64_t slab_rows = ceil_div(left.rows, ceil_div(left.rows, kSlabRows));
  const Scratch memory(n * slab_rows * kWordBytes);
  for (std::int64_t row = 0; row < left.rows; row += slab_rows) {
    const MutableMatrix sums{memory.data(), DType::kFloat32, n,
                             smaller(left.rows - row, slab_rows)};
    run_product(table.family(left.dtype, left.dtype),
                {.left = checked_view("matmul", "right", product.right.transposed()),
                 .right = left.block(row, 0, sums.columns, left.columns).transposed(),
                 .output = plain_output(table, sums)},
                context);
    for_each_range(context, sums.columns, 32, [&](std::int64_t begin, std::int64_t end) {
      finish_transposed(product.output, sums.block(0, begin, n, end - begin), row + begin);
    });
  }
}

void run_whole_depth(const GemmTable& table, const Product& product, const Context& context) {
  const GemmFamily& family = table.family(product.left.dtype, product.right.dtype);
  if (has_few_columns(family, product)) return run_transposed(table, product, context);
  run_product(family, product, context);
}

/// By the shape alone, so that threads change no sum.
std::int64_t depth_slices(const Product& product) {
  constexpr std::int64_t kMaxSide = 128;
  constexpr std::int64_t kMinDepth = 2048;
  constexpr std::int64_t kMinElements = std::int64_t{1} << 16;
  constexpr std::int64_t kMaxSlices = 64;
  const std::int64_t m = product.left.rows, k = product.right.rows, n = product.right.columns;
  if (k < 2 * kMinDepth || m > kMaxSide || n > kMaxSide) return 1;
  const std::int64_t most = smaller(smaller(k / kMinDepth, k * (m + n) / kMinElements), kMaxSlices);
  return most == 0 ? 1 : static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(most));
}

void run_in_slices(const GemmTable& table, const Product& product, std::int64_t slices,
                   const Context& context) {
  const std::int64_t m = product.left.rows, k = product.right.rows, n = product.right.columns;
  const std::int64_t stride = round_up(n, kColumnPadding);
  const Scratch memory(slices * m * stride * kWordBytes);
  auto* totals = memory.data<float>();
  std::fill_n(totals, m * stride, 0.0F);
  const Microkernel& tiled = table.family(product.left.dtype, product.right.dtype).tiled;
  for_each_job(context, slices, product_cycles(tiled, m, k / slices, n),
               [&](std::int64_t slice, const Context& where) {
                 const std::int64_t first = k * slice / slices;
                 const std::int64_t depth = k * (slice + 1) / slices - first;
                 const MutableMatrix sums{totals + slice * m * stride, DType::kFloat32, m, n,
                                          stride};
                 run_whole_depth(table,
                                 {.left = product.left.block(0, first, m, depth),
                                  .right = product.right.block(first, 0, depth, n),
                                  .output = plain_output(table, sums)},
                                 where);
               });
  for_each_range(context, m, static_cast<double>(slices * n),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t row = begin; row < end; ++row) {
                     for (std::int64_t slice = 1; slice < slices; ++slice) {
                       const float* sums = totals + (slice * m + row) * stride;
                       for (std::int64_t i = 0; i < n; ++i) totals[row * stride + i] += sums[i];
                     }
                   }
                   Sums finished = float_sums(totals + begin * stride, stride, end - begin, n);
                   finished.row = begin;
                   product.output.finish(product.output, finished);
                 });
}

}  // namespace

void run_float_product(const GemmTable& table, const Product& product, const Context& context) {
  const std::int64_t slices = depth_slices(product);
  if (slices > 1) return run_in_slices(table, product, slices, context);
  run_whole_depth(table, product, context);
}

}  // namespace foothill
