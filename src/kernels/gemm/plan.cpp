#include "kernels/gemm/plan.h"

#include <algorithm>

#include "kernels/cpu.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// A thread's sums, which wait between blocks of the depth.
constexpr std::int64_t kSumsBytes = std::int64_t{2} << 20;
/// With more rows, reading the right operand is too small a part of the time to be worth hiding.
constexpr std::int64_t kMostFetchingRows = 192;

std::int64_t most_columns(const Microkernel& kernel, const Plan& plan) {
  // A view is read in runs as long as its sums allow, which must stay in L1.
  if (kernel.pack_right == nullptr) return 6144 / std::min<std::int64_t>(plan.rows, 4);
  if (kernel.block_columns > 0) return kernel.block_columns;
  // A block that is being fetched takes room too.
  const std::int64_t budget =
      std::min(this_cpu().l2_bytes / (plan.fetches_right ? 4 : 2), std::int64_t{768} << 10);
  return std::min<std::int64_t>(budget / right_stride(kernel, plan.depth) * kPanelColumns, 1024);
}

/// Of `least` to `most` blocks of rows, the number that should finish first. Threads take tasks in
/// rounds, and each task prepares its right operand anew, which costs as much as a few rows.
std::int64_t best_row_blocks(const Microkernel& kernel, std::int64_t rows, std::int64_t across,
                             int threads, std::int64_t least, std::int64_t most) {
  const auto time = [&](std::int64_t blocks) {
    const std::int64_t height = piece_size(rows, blocks, kernel.rows);
    return ceil_div(ceil_div(rows, height) * across, threads) * (height + 2 * kernel.rows);
  };
  std::int64_t best = least;
  for (std::int64_t blocks = least + 1; blocks <= most; ++blocks) {
    if (time(blocks) < time(best)) best = blocks;
  }
  return best;
}

}  // namespace

const Microkernel& choose_kernel(const GemmFamily& family, const Product& product) {
  const std::int64_t m = product.left.rows;
  const Matrix& right = product.right;
  if (product.decode_right) return family.tiled;
  if (family.large.multiply != nullptr && m >= 96 && right.rows >= 512 && right.columns >= 256) {
    return family.large;
  }
  if (product.packed_right.data != nullptr) {
    return m <= family.streaming.most_rows ? family.streaming : family.tiled;
  }
  // Packing contiguous columns means transposing them. Long dot products do without.
  const bool long_dots = right.column_stride != 1 && right.rows >= 512;
  return m <= (long_dots ? family.direct.most_dot_rows : family.direct.most_rows) ? family.direct
                                                                                  : family.tiled;
}

Plan make_plan(const Microkernel& kernel, const Product& product, const Context& context) {
  const std::int64_t m = product.left.rows;
  const std::int64_t k = product.right.rows;
  const std::int64_t n = product.right.columns;
  const std::int64_t depth = piece_size(k, ceil_div(k, kernel.most_depth), kernel.line_depth);
  const bool prepacked = product.packed_right.data != nullptr;
  Plan plan{
      .rows = m,
      .columns = n,
      .depth = depth,
      .threads = useful_threads(context, product_cycles(kernel, m, k, n)),
      .copies_right = prepacked ? kernel.expand_right != nullptr : kernel.pack_right != nullptr,
      .keeps_sums = depth < k || kernel.keeps_sums,
      .fetches_right =
          kernel.fetches && !prepacked && !product.decode_right && m <= kMostFetchingRows};

  // Columns are split first, since that repeats no packing. A few tasks a thread absorb a stall.
  const std::int64_t unit = std::max(kernel.columns, kColumnPadding);
  const std::int64_t wanted = plan.threads == 1 ? 1 : plan.threads * (kernel.rows > 1 ? 4 : 1);
  const std::int64_t fitting =
      ceil_div(n, std::max(round_down(most_columns(kernel, plan), unit), unit));
  const std::int64_t narrowest =
      std::max(kernel.block_columns / 2, m >= 16 * kernel.rows ? 128 : unit);
  std::int64_t column_blocks = std::max(fitting, std::min(wanted, n / narrowest));
  if (column_blocks >= plan.threads) column_blocks = round_up(column_blocks, plan.threads);
  plan.columns = piece_size(n, column_blocks, unit);

  const std::int64_t least =
      plan.keeps_sums ? ceil_div(m * plan.columns * kWordBytes, kSumsBytes) : 1;
  const std::int64_t most = std::min(least + plan.threads - 1, m / (4 * kernel.rows));
  const std::int64_t across = ceil_div(n, plan.columns);
  plan.rows =
      piece_size(m, best_row_blocks(kernel, m, across, plan.threads, least, most), kernel.rows);
  return plan;
}

}  // namespace foothill
