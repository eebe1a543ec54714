// The order of tokens among experts and ranks.

#pragma once

#include <numeric>

#include "torch/ops/matmul/mix_rows.h"

namespace foothill::npu {

/// How many experts each token chooses.
inline c10::SymInt top_k_of(const Tensor& choices) {
  return choices.defined() && choices.dim() == 2 ? choices.sym_size(1) : 1;
}

/// The positions of the keys in sorted order. Equal keys keep their order.
inline Integers sorted_order(const Integers& keys) {
  Integers order(keys.size());
  if (keys.empty()) return order;
  const auto [lowest, highest] = std::ranges::minmax(keys);
  constexpr std::int64_t kMaxCounted = 1 << 14;
  if (lowest < 0 || highest >= kMaxCounted) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return keys[i]; });
    return order;
  }
  // Experts are few, so counting them sorts them.
  Integers sizes(highest + 1);
  for (const std::int64_t key : keys) ++sizes[key];
  Integers starts = starts_of(sizes);
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) order[starts[keys[i]]++] = i;
  return order;
}

/// `sizes` is a table of `rows` rows. Gives it column by column.
inline Integers transposed_table(const Integers& sizes, std::int64_t rows) {
  Integers table(sizes.size());
  for (std::int64_t i = 0; i < std::ssize(sizes); ++i) {
    table[i] = sizes[i % rows * (std::ssize(sizes) / rows) + i / rows];
  }
  return table;
}

/// The sum of each row of such a table.
inline Integers row_sums(const Integers& sizes, std::int64_t rows) {
  Integers sums(rows);
  for (std::int64_t i = 0; i < std::ssize(sizes); ++i)
    sums[i * rows / std::ssize(sizes)] += sizes[i];
  return sums;
}

/// Where each of several runs of rows ends.
inline Integers ends_of(Integers sizes) {
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

/// Tokens lie in runs, whose lengths the table `sizes` of `rows` rows gives. These terms put them
/// in the order of the transposed table: by expert instead of by rank, or back.
inline RowTerms transposing_terms(const Integers& sizes, std::int64_t rows) {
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
