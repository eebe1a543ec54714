#include "torch/ops/matmul/mix_rows.h"

#include <numeric>

#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {

Integers starts_of(const Integers& sizes) {
  Integers starts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  return starts;
}

void mix_rows_into(const Tensor& in, const RowTerms& terms, const Tensor& out) {
  mix_rows_into(Tensors{in}, terms, out);
}

void mix_rows_into(const Tensors& in, const RowTerms& terms, const Tensor& out) {
  if (out.numel() == 0) return;
  const std::int64_t width = in[0].size(1);
  const DType dtype = in[0].element_size() == 1 ? DType::kInt8 : kernel_dtype(in[0].scalar_type());
  c10::SmallVector<Tensor, 4> dense;
  c10::SmallVector<Matrix, 4> sources;
  for (const Tensor& matrix : in) {
    dense.push_back(matrix.contiguous());
    sources.push_back({dense.back().const_data_ptr(), dtype, matrix.size(0), width});
  }
  foothill::mix_rows(sources, terms, {output_data(out), dtype, out.numel() / width, width},
                     kernel_context());
}

Tensor mix_rows(const Call& call, const Tensor& in, const RowTerms& terms,
                const c10::SymInt& rows) {
  c10::SymDimVector shape(in.sym_sizes());
  shape.front() = rows;
  Tensor out = call.empty(shape, in.scalar_type());
  if (call.has_values())
    mix_rows_into(in.dim() == 2 ? in : in.unsqueeze(-1).flatten(1), terms, out);
  return out;
}

}  // namespace foothill::npu
