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

Integers row_sums(const Integers& sizes, std::int64_t rows) {
  Integers sums(rows);
  for (std::int64_t i = 0; i < std::ssize(sizes); ++i)
    sums[i * rows / std::ssize(sizes)] += sizes[i];
  return sums;
}

Integers ends_of(Integers sizes) {
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

RowTerms transposing_terms(const Integers& sizes, std::int64_t rows) {
  const Integers ends = transposed_table(ends_of(sizes), rows);
  const Integers lengths = transposed_table(sizes, rows);
  RowTerms terms;
  for (std::size_t run = 0; run < lengths.size(); ++run) {
    for (std::int64_t row = ends[run] - lengths[run]; row < ends[run]; ++row) {
      terms.push_back({std::ssize(terms), row});
    }
  }
  return terms;
}

}  // namespace foothill::npu
