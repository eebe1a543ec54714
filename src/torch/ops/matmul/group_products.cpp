#include "torch/ops/matmul/group_products.h"

#include <vector>

#include "kernels/gemm/series.h"
#include "support/parallel.h"

namespace foothill::npu {

void GroupProduct::multiply(const MutableMatrix& target, const Epilogue& epilogue,
                            const Context& context) const {
  if (packed != nullptr) return matmul(left, *packed, target, epilogue, context);
  matmul_before(next_right, left, right, target, epilogue, context);
}

void for_each_group(std::span<GroupProduct> products, const Context& context,
                    c10::function_ref<void(std::int64_t, const Context&)> job) {
  const auto cycles = [](const GroupProduct& product) {
    const MutableMatrix& out = product.out;
    return 500 + static_cast<double>(product.left.columns * out.columns * (out.rows + 8)) / 64;
  };
  double total = 0, small_total = 0;
  for (const GroupProduct& product : products) total += cycles(product);
  // Routing is uneven. A group that would hold up its thread gets them all, and the rest share.
  std::vector<std::int64_t> small;
  for (std::int64_t i = 0; i < std::ssize(products); ++i) {
    if (cycles(products[i]) * 4 * context.threads > total) {
      job(i, context);
      continue;
    }
    if (!small.empty()) products[small.back()].next_right = products[i].right;
    small.push_back(i);
    small_total += cycles(products[i]);
  }
  if (small.empty()) return;
  for_each_job(context, std::ssize(small), small_total / static_cast<double>(small.size()),
               [&](std::int64_t i, const Context& where) { job(small[i], where); });
}

}  // namespace foothill::npu
