#include "torch/ops/moe/expert_rows.h"

#include <numeric>

namespace foothill::npu {

Integers sorted_order(const Integers& keys) {
  Integers order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return keys[i]; });
  return order;
}

Integers transposed_table(const Integers& sizes, std::int64_t rows) {
  Integers table(sizes.size());
  for (std::int64_t i = 0; i < std::ssize(sizes); ++i) {
    table[i] = sizes[i % rows * (std::ssize(sizes) / rows) + i / rows];
  }
  return table;
}

RowTerms transposing_terms(const Integers& sizes, std::int64_t rows) {
  Integers starts = starts_of(sizes);
  starts.pop_back();
  starts = transposed_table(starts, rows);
  const Integers lengths = transposed_table(sizes, rows);
  RowTerms terms;
  for (std::size_t run = 0; run < lengths.size(); ++run) {
    for (std::int64_t i = 0; i < lengths[run]; ++i) {
      terms.push_back({std::ssize(terms), starts[run] + i});
    }
  }
  return terms;
}

}  // namespace foothill::npu
