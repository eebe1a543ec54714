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

Integers starts_of(const Integers& sizes) {
  Integers starts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  return starts;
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

void mix_into(const at::Tensor& in, const RowTerms& terms, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const at::Tensor dense = in.contiguous();
  const std::int64_t width = in.size(1);
  const DType dtype = in.element_size() == 1 ? DType::kInt8 : kernel_dtype(in.scalar_type());
  mix_rows({dense.const_data_ptr(), dtype, in.size(0), width}, terms,
           {output_data(out), dtype, out.numel() / width, width}, kernel_context());
}

at::Tensor mixed(const at::Tensor& in, const RowTerms& terms, const c10::SymInt& rows) {
  c10::SymDimVector shape(in.sym_sizes());
  shape.front() = rows;
  at::Tensor out = new_output(shape, in.scalar_type(), in);
  if (!in.is_meta()) mix_into(in.dim() == 2 ? in : in.unsqueeze(-1).flatten(1), terms, out);
  return out;
}

}  // namespace foothill::npu
