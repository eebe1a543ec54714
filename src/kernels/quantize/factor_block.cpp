#include "kernels/quantize/factor_block.h"

#include <algorithm>

#include "kernels/views.h"
#include "support/integers.h"

namespace foothill {
namespace {

bool has_contiguous_groups(const GroupFactors& factors) {
  return factors.values.row_stride == 1 && factors.pair_stride == 2 && factors.columns == 1;
}

}  // namespace

FactorBlock::FactorBlock(const KernelTable& table, const ScaledWeights& weights, BlockShape largest,
                         bool any_order)
    : table_(table),
      weights_(weights),
      by_column_(any_order && largest.rows >= kLineWords && has_contiguous_groups(weights.scales) &&
                 (!weights.offsets || has_contiguous_groups(weights.offsets))),
      // An odd number of cache lines, the last of which takes what `broadcast` writes too many.
      stride_(round_up(by_column_ ? largest.rows : largest.columns, kRunCodes) + kBroadcastPadding),
      size_(stride_ * (by_column_ ? largest.columns : largest.rows)),
      memory_((weights.offsets ? 2 : 1) * size_ * kWordBytes) {
  std::fill_n(scales(), (weights.offsets ? 2 : 1) * size_, 1.0F);
}

void FactorBlock::read(std::int64_t group, std::int64_t groups, std::int64_t column,
                       std::int64_t columns) {
  const std::int64_t lines = by_column_ ? columns : groups;
  used_ = lines * stride_;
  for (const auto& [factors, out] :
       {std::pair{&weights_.scales, scales()}, {&weights_.offsets, offsets()}}) {
    for (std::int64_t i = 0; i < lines && *factors; ++i) {
      if (by_column_) {
        read_line(*factors, group, column + i, groups, out + i * stride_);
      } else {
        read_line(*factors, group + i, column, columns, out + i * stride_);
      }
    }
  }
}

void FactorBlock::read_line(const GroupFactors& factors, std::int64_t group, std::int64_t column,
                            std::int64_t count, float* out) const {
  const Matrix& values = factors.values;
  const std::byte* first = values.at(group % 2, column / factors.columns) +
                           bytes(values.dtype, group / 2 * factors.pair_stride);
  const std::int64_t stride = by_column_ ? 1 : values.column_stride;
  if (factors.columns > 1) {
    table_.quantize.broadcast(reinterpret_cast<const float*>(first), stride,
                              factors.columns - column % factors.columns, factors.columns, count,
                              out);
  } else if (values.dtype == DType::kInt8) {
    table_.weights.decode_exponents(first, stride, count, out);
  } else {
    gather(table_, {first, values.dtype, stride}, count, DType::kFloat32, out);
  }
}

}  // namespace foothill
