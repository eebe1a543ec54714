#include "kernels/gemm/plan.h"

#include <algorithm>
#include <numeric>

#include "kernels/views.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// A thread's sums, which wait between blocks of the depth.
constexpr std::int64_t kSumsBytes = std::int64_t{2} << 20;
/// Up to this size, each thread packs its own left operand sooner than wait for the others.
constexpr std::int64_t kPrivateLeftBytes = std::int64_t{128} << 10;
/// A thread's own packed rows, which wait in the last level of cache between blocks of columns.
constexpr std::int64_t kMaxKeptLeftBytes = std::int64_t{4} << 20;
/// A product this small is one block, which spares it the cost of planning.
constexpr std::int64_t kTinySide = 64;
/// With more rows, copying the right operand is too small a part of the time to be worth room in
/// L2.
constexpr std::int64_t kMaxFetchingRows = 192;

std::int64_t max_columns(const Microkernel& kernel, const Plan& plan, std::int64_t l2_bytes) {
  // A view is read in runs as long as its sums allow, which must stay in L1.
  if (kernel.pack_right == nullptr) return 6144 / std::min<std::int64_t>(plan.rows, 4);
  if (kernel.block_columns > 0) return kernel.block_columns;
  // A block that is being fetched takes room too.
  const bool halved = plan.fetches_right && (!plan.copies_right || plan.rows <= kMaxFetchingRows);
  const std::int64_t budget = std::min(l2_bytes / (halved ? 4 : 2), std::int64_t{768} << 10);
  return std::min<std::int64_t>(budget / right_stride(kernel, plan.depth) * kPanelColumns,
                                kMaxBlockColumns);
}

/// Of `min_blocks` to `max_blocks` blocks of rows, the number that should finish first. Threads
/// take tasks in rounds, and each task prepares its right operand anew, which costs as much as a
/// few rows, or as one if it is not packed.
std::int64_t best_row_blocks(const Microkernel& kernel, std::int64_t rows, std::int64_t across,
                             int threads, std::int64_t min_blocks, std::int64_t max_blocks) {
  const std::int64_t preparing = kernel.rows == 1 ? 1 : 2 * kernel.rows;
  const auto time = [&](std::int64_t blocks) {
    const std::int64_t height = piece_size(rows, blocks, kernel.rows);
    return ceil_div(ceil_div(rows, height) * across, threads) * (height + preparing);
  };
  std::int64_t best = min_blocks;
  for (std::int64_t blocks = min_blocks + 1; blocks <= max_blocks; ++blocks) {
    if (time(blocks) < time(best)) best = blocks;
  }
  return best;
}

/// Rounding a width up can leave the last round of tasks half empty. This takes a narrower one
/// where that saves a tenth, and stops as soon as no width could.
std::int64_t best_width(std::int64_t columns, int threads, std::int64_t widest,
                        std::int64_t narrowest, std::int64_t unit) {
  const auto time = [&](std::int64_t width) {
    return ceil_div(ceil_div(columns, width), threads) * width;
  };
  std::int64_t best = widest;
  for (std::int64_t width = widest - unit;
       width >= narrowest && 10 * columns < 9 * time(best) * threads; width -= unit) {
    if (10 * time(width) < 9 * time(best)) best = width;
  }
  return best;
}

std::int64_t column_unit(const Microkernel& kernel) {
  return std::max(kernel.columns, kColumnPadding);
}

/// The fewest blocks of columns that each fit the cache.
std::int64_t fitting_blocks(const Microkernel& kernel, const Plan& plan, std::int64_t l2_bytes) {
  const std::int64_t unit = column_unit(kernel);
  return ceil_div(plan.columns,
                  std::max(round_down(max_columns(kernel, plan, l2_bytes), unit), unit));
}

/// The rows whose packed copy stays in or near a core's cache.
std::int64_t cached_rows(const Microkernel& kernel, std::int64_t depth, std::int64_t l2_bytes) {
  return std::max<std::int64_t>(2 * l2_bytes / left_stride(kernel, depth), 4) * kernel.rows;
}

/// Gives each thread rows of its own, so that no core reads what another has packed or writes
/// beside it. Each block of rows reads the whole right operand, and may pack it again, so this
/// declines where the blocks would be too short for that, or would not go round.
bool split_rows(const Microkernel& kernel, std::int64_t depth, std::int64_t l2_bytes, Plan& plan) {
  if (kernel.rows == 1 || kernel.block_columns > 0) return false;
  const std::int64_t best =
      smaller(plan.copies_right ? 256 : 128, cached_rows(kernel, depth, l2_bytes));
  const std::int64_t rounds = larger((plan.rows / plan.threads + best / 2) / best, 1);
  const std::int64_t rows = piece_size(plan.rows, rounds * plan.threads, kernel.rows);
  const double right_bytes_per_cycle = kernel.speed *
                                       static_cast<double>(kernel.planes * kLineBytes) /
                                       static_cast<double>(kernel.line_depth * rows);
  const bool goes_round = 9 * rows * rounds * plan.threads <= 10 * plan.rows;
  if (right_bytes_per_cycle > (plan.copies_right ? 0.75 : 1.5) || !goes_round) return false;
  plan.columns =
      piece_size(plan.columns, fitting_blocks(kernel, plan, l2_bytes), column_unit(kernel));
  plan.rows = rows;
  return true;
}

/// Vectors multiply floats so slowly that each thread can afford to pack all that it reads. This
/// takes the grid of blocks that should finish first, and declines if packing would still count.
bool split_floats(const Microkernel& kernel, std::int64_t depth, std::int64_t l2_bytes,
                  Plan& plan) {
  constexpr double kPackingCycles = 0.4;  // For an element, with the wait for it.
  constexpr std::int64_t kMaxRows = 384;
  const std::int64_t m = plan.rows;
  const std::int64_t unit = column_unit(kernel);
  const std::int64_t units = ceil_div(plan.columns, unit);
  const std::int64_t fitting = fitting_blocks(kernel, plan, l2_bytes);
  const std::int64_t fewest = ceil_div(m, kMaxRows);
  Plan best = plan;
  double best_time = 0;
  double best_packing = 0;
  for (std::int64_t down = fewest; down < fewest + plan.threads; ++down) {
    const std::int64_t rows = piece_size(m, down, kernel.rows);
    if (ceil_div(m, rows) != down) continue;
    const std::int64_t even = round_up(fitting, plan.threads / std::gcd(plan.threads, down));
    const std::int64_t width = piece_size(plan.columns, even, unit);
    const std::int64_t across = ceil_div(plan.columns, width);
    const bool streams = left_bytes(kernel, rows, depth) > kMaxKeptLeftBytes;
    // The busiest thread's, for one step of the depth.
    const std::int64_t tasks = ceil_div(down * across, plan.threads);
    const auto columns = static_cast<double>(ceil_div(tasks * units, across) * unit);
    const auto left = static_cast<double>(rows * (streams ? tasks : ceil_div(tasks, across)));
    const double packing = kPackingCycles * (left + columns);
    const double time = columns * static_cast<double>(smaller(rows, m)) / kernel.speed + packing;
    if (best_time > 0 && time >= best_time) continue;
    best_time = time;
    best_packing = packing;
    best.rows = rows;
    best.columns = width;
    best.streams_left = streams;
  }
  if (best_time == 0 || 8 * best_packing > best_time) return false;
  plan = best;
  return true;
}

/// Splits the columns first, which repeats no packing. A few tasks a thread absorb a stall.
void split_columns(const Microkernel& kernel, std::int64_t depth, std::int64_t l2_bytes,
                   Plan& plan) {
  const std::int64_t m = plan.rows;
  const std::int64_t n = plan.columns;
  const std::int64_t unit = column_unit(kernel);
  const std::int64_t wanted = plan.threads == 1 ? 1 : plan.threads * (kernel.rows > 1 ? 4 : 1);
  const std::int64_t narrowest =
      std::max(kernel.block_columns / 2, m >= 16 * kernel.rows ? 128 : unit);
  std::int64_t blocks =
      std::max(fitting_blocks(kernel, plan, l2_bytes), std::min(wanted, n / narrowest));
  if (blocks >= plan.threads) blocks = round_up(blocks, plan.threads);
  plan.columns = piece_size(n, blocks, unit);
  if (blocks >= plan.threads) {
    plan.columns = best_width(n, plan.threads, plan.columns, narrowest, unit);
  } else if (kernel.block_columns > 0 && blocks * (m / (4 * kernel.rows)) < plan.threads) {
    // Blocks narrower than the kernel likes cost less than idle threads.
    plan.columns = piece_size(n, plan.threads, unit);
  }

  const std::int64_t across = ceil_div(n, plan.columns);
  std::int64_t min_blocks =
      plan.keeps_sums ? ceil_div(m * plan.columns * kWordBytes, kSumsBytes) : 1;
  // A row that is used once is best packed just before that, into the cache.
  if (across == 1)
    min_blocks = std::max(min_blocks, ceil_div(m, cached_rows(kernel, depth, l2_bytes)));
  const std::int64_t max_blocks = std::min(min_blocks + plan.threads - 1, m / (4 * kernel.rows));
  // An even height starts each block of a transposed int4 operand at a whole byte.
  plan.rows =
      piece_size(m, best_row_blocks(kernel, m, across, plan.threads, min_blocks, max_blocks),
                 round_up(kernel.rows, 2));
  plan.shares_left =
      across > 1 && kernel.rows > 1 && left_bytes(kernel, m, depth) > kPrivateLeftBytes;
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
    return m <= family.streaming.max_rows ? family.streaming : family.tiled;
  }
  // Packing contiguous columns means transposing them. Long dot products do without.
  if (right.column_stride != 1 && right.rows >= 512) {
    const Microkernel& dots = family.dots.multiply != nullptr ? family.dots : family.direct;
    return m <= dots.max_dot_rows ? dots : family.tiled;
  }
  // Short dot products spend their time on adding lanes.
  if (right.column_stride != 1 && m > 4) return family.tiled;
  return m <= family.direct.max_rows ? family.direct : family.tiled;
}

std::int64_t first_column(const Microkernel& kernel, const Plan& plan, std::int64_t columns,
                          std::int64_t index) {
  const std::int64_t unit = column_unit(kernel);
  return smaller(index * ceil_div(columns, unit) / ceil_div(columns, plan.columns) * unit, columns);
}

Plan make_plan(const Microkernel& kernel, const Product& product, const Context& context,
               std::int64_t l2_bytes) {
  const std::int64_t m = product.left.rows;
  const std::int64_t k = product.right.rows;
  const std::int64_t n = product.right.columns;
  const std::int64_t depth = piece_size(k, ceil_div(k, kernel.max_depth), kernel.line_depth);
  const bool copies_right = product.packed_right.data != nullptr ? kernel.expand_right != nullptr
                                                                 : kernel.pack_right != nullptr;
  const bool floats = is_float(product.left.dtype);
  Plan plan{.rows = m,
            .columns = n,
            .depth = depth,
            .threads = useful_threads(context, product_cycles(kernel, m, k, n)),
            .copies_right = copies_right,
            .keeps_sums = depth < k || kernel.keeps_sums,
            .fetches_right = kernel.fetches && (floats || !copies_right || m <= kMaxFetchingRows)};

  const bool float_tiles = floats && kernel.rows > 1;
  if (plan.threads == 1 && k <= depth && m <= kTinySide && n <= kTinySide) {
    plan.rows = round_up(m, kernel.rows);
    plan.columns = round_up(n, column_unit(kernel));
  } else if (!(float_tiles && split_floats(kernel, k, l2_bytes, plan)) &&
             !split_rows(kernel, k, l2_bytes, plan)) {
    split_columns(kernel, k, l2_bytes, plan);
  }
  // What is read only once is best packed just before that.
  if (float_tiles && plan.columns >= n) plan.streams_left = true;
  return plan;
}

}  // namespace foothill
