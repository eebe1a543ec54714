// How products are shared among more threads than a test machine has.

#include "kernels/gemm/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "foothill/isa.h"
#include "kernels/table.h"

namespace foothill {
namespace {

/// The share of the time that threads are busy, if a task takes as long as its block is large.
double busy_share(const Plan& plan, std::int64_t m, std::int64_t n, int threads) {
  std::vector<std::int64_t> loads(plan.threads);
  for (std::int64_t column = 0; column < n; column += plan.columns) {
    for (std::int64_t row = 0; row < m; row += plan.rows) {
      *std::ranges::min_element(loads) +=
          std::min(plan.rows, m - row) * std::min(plan.columns, n - column);
    }
  }
  return static_cast<double>(m * n) / static_cast<double>(std::ranges::max(loads) * threads);
}

TEST(Plan, LargeProductsKeepEveryThreadBusy) {
  const std::array<std::array<std::int64_t, 3>, 7> shapes{{{512, 1024, 4096},
                                                           {2048, 3072, 12288},
                                                           {4099, 4099, 4099},
                                                           {16384, 1024, 384},
                                                           {1, 4096, 14336},
                                                           {16, 4096, 11008},
                                                           {128, 4096, 4096}}};
  std::byte some_byte{};
  for (const int threads : {2, 3, 6, 16, 48, 64}) {
    const Context context{default_isa(), threads, [](int, const std::function<void(int)>&) {}};
    for (const DType dtype : {DType::kInt8, DType::kBFloat16}) {
      for (const auto [m, k, n] : shapes) {
        for (const Panels packed : {Panels{}, Panels{&some_byte}}) {
          const Product product{{nullptr, dtype, m, k}, {nullptr, dtype, k, n}, packed, {}, {}};
          const GemmFamily& family = kernel_table(context.isa).gemm.family(dtype, dtype);
          const Plan plan = make_plan(choose_kernel(family, product), product, context);
          EXPECT_GT(busy_share(plan, m, n, threads), 0.85)
              << m << "x" << k << "x" << n << " " << name(dtype) << " on " << threads
              << (packed.data != nullptr ? ", packed" : "");
        }
      }
    }
  }
}

}  // namespace
}  // namespace foothill
