#include "torch/ops/moe/expert_rows.h"

#include <algorithm>
#include <numeric>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/kernel_call.h"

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

at::Tensor mixed(const at::Tensor& in, const RowTerms& terms, const c10::SymInt& rows) {
  c10::SymDimVector shape(in.sym_sizes());
  shape.front() = rows;
  at::Tensor out = new_output(shape, in.scalar_type(), in);
  if (!in.is_meta()) mix_rows_into(in.dim() == 2 ? in : in.unsqueeze(-1).flatten(1), terms, out);
  return out;
}

}  // namespace foothill::npu
