// How products are cut up, on machines with other tiles, caches and threads than the one at hand.

#include "kernels/gemm/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/table.h"
#include "support/integers.h"

namespace foothill {
namespace {

using enum DType;

/// What a plan sees of a target. The kernels that it is given are never run.
struct Target {
  const char* name;
  std::int64_t tile_rows;
  std::int64_t tile_columns;
  double speed;  ///< As a multiple of the portable kernels'.
  bool widens_int8;
  std::int64_t min_l2_kib = 0;  ///< No core with this target has less.
};

constexpr std::array<Target, 7> kTargets{{{"portable", 6, 8, 1, true},
                                          {"neon_dot", 6, 16, 2, false},
                                          {"avx2", 6, 16, 2, true},
                                          {"avx_vnni", 6, 16, 4, false},
                                          {"avx512", 12, 32, 4, true},
                                          {"avx512_vnni", 12, 32, 8, false},
                                          {"amx", 32, 32, 48, false, 1024}}};

/// The portable tier, which is the same on every machine, in the shape of another target.
GemmFamily family_on(const Target& target, DType left, DType right) {
  const GemmTable& portable = kernel_table(Isa::kPortable).gemm;
  GemmFamily family = portable.family(left, right);
  if (right == kInt8 && !target.widens_int8) {
    family.tiled = portable.int8_by_int4.tiled;
    family.streaming.planes = 1;
    family.large = {};
  }
  for (Microkernel* kernel : {&family.tiled, &family.streaming, &family.large}) {
    kernel->rows = target.tile_rows;
    kernel->columns = target.tile_columns;
    kernel->speed *= target.speed;
  }
  family.direct.columns *= target.tile_columns / 8;
  return family;
}

struct Planned {
  std::int64_t m, n;
  std::int64_t l2_bytes;
  int threads;
  const Microkernel& kernel;
  Plan plan;
};

/// Calls `check` on the plans of large products, which between them take every kind of kernel.
template <class Check>
void for_each_plan(const Check& check) {
  constexpr std::array<std::array<std::int64_t, 3>, 7> kShapes{{{512, 1024, 4096},
                                                                {2048, 3072, 12288},
                                                                {4099, 4099, 4099},
                                                                {16384, 1024, 384},
                                                                {1, 4096, 14336},
                                                                {16, 4096, 11008},
                                                                {128, 4096, 4096}}};
  std::byte some_byte{};
  const auto check_product = [&](const Target& target, const Product& product) {
    const GemmFamily family = family_on(target, product.left.dtype, product.right.dtype);
    const Microkernel& kernel = choose_kernel(family, product);
    for (const std::int64_t l2_kib : {256, 512, 1024, 1280, 2048}) {
      if (l2_kib < target.min_l2_kib) continue;
      for (const int threads : {1, 2, 3, 6, 16, 48, 64}) {
        SCOPED_TRACE(testing::Message() << l2_kib << " KiB, " << threads << " threads");
        const Context context{Isa::kPortable, threads, [](int, const std::function<void(int)>&) {}};
        check(Planned{product.left.rows, product.right.columns, l2_kib << 10, threads, kernel,
                      make_plan(kernel, product, context, l2_kib << 10)});
      }
    }
  };
  for (const Target& target : kTargets) {
    for (const auto& [left, right] :
         {std::pair{kInt8, kInt8}, {kInt8, kInt4}, {kInt4, kInt4}, {kBFloat16, kBFloat16}}) {
      for (const auto [m, k, n] : kShapes) {
        SCOPED_TRACE(testing::Message() << target.name << ", " << name(left) << " by "
                                        << name(right) << ", " << m << "x" << k << "x" << n);
        Product product{{nullptr, left, m, k}, {nullptr, right, k, n}, {}, {}, {}};
        check_product(target, product);
        if (right == kInt4) continue;
        SCOPED_TRACE("packed");
        product.packed_right = {&some_byte};
        check_product(target, product);
      }
    }
  }
}

/// The share of the time that threads are busy, if a task takes as long as its block is large.
double busy_share(const Planned& planned) {
  const auto& [m, n, l2_bytes, threads, kernel, plan] = planned;
  std::vector<std::int64_t> loads(plan.threads);
  for (std::int64_t block = 0; block < ceil_div(n, plan.columns); ++block) {
    const std::int64_t width =
        first_column(kernel, plan, n, block + 1) - first_column(kernel, plan, n, block);
    EXPECT_GT(width, 0);
    EXPECT_LE(width, plan.columns);
    for (std::int64_t row = 0; row < m; row += plan.rows) {
      *std::ranges::min_element(loads) += std::min(plan.rows, m - row) * width;
    }
  }
  return static_cast<double>(m * n) / static_cast<double>(std::ranges::max(loads) * threads);
}

/// The same if threads could take single tiles, which may not go round either.
double best_share(const Planned& planned) {
  const std::int64_t tiles =
      ceil_div(planned.m, planned.kernel.rows) * ceil_div(planned.n, planned.kernel.columns);
  return static_cast<double>(tiles) / static_cast<double>(round_up(tiles, planned.threads));
}

TEST(Plan, LargeProductsKeepEveryThreadBusy) {
  for_each_plan(
      [](const Planned& planned) { EXPECT_GT(busy_share(planned), 0.85 * best_share(planned)); });
}

TEST(Plan, BlocksAreWholeTilesAndFitTheCache) {
  for_each_plan([](const Planned& planned) {
    const auto& [m, n, l2_bytes, threads, kernel, plan] = planned;
    EXPECT_EQ(plan.rows % kernel.rows, 0);
    EXPECT_EQ(plan.columns % std::max(kernel.columns, kColumnPadding), 0);
    EXPECT_EQ(plan.depth % kernel.line_depth, 0);
    if (kernel.pack_right == nullptr || kernel.block_columns > 0) return;
    EXPECT_LE(plan.columns, kMaxBlockColumns);
    if (plan.columns > kColumnPadding) {
      EXPECT_LE(right_bytes(kernel, plan.depth, plan.columns), l2_bytes / 2);
    }
  });
}

}  // namespace
}  // namespace foothill
