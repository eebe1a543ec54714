#include "kernels/gemm/few_columns.h"

#include <array>

#include "kernels/gemm/nest.h"
#include "kernels/views.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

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

}  // namespace

bool has_few_columns(const GemmFamily& family, const Product& product) {
  constexpr std::int64_t kMinDepth = 32;
  const Matrix& right = product.right;
  const std::int64_t most =
      smaller(family.direct.max_dot_rows, larger(family.direct.max_rows, family.tiled.columns / 2));
  return is_float(right.dtype) && product.packed_right.data == nullptr && right.columns <= most &&
         right.rows >= kMinDepth && product.left.rows > right.columns;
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
                 .output = {.finish = table.choose_finish(false, sums.dtype), .matrix = sums}},
                context);
    for_each_range(context, sums.columns, 32, [&](std::int64_t begin, std::int64_t end) {
      finish_transposed(product.output, sums.block(0, begin, n, end - begin), row + begin);
    });
  }
}

}  // namespace foothill
