#pragma once

#include "kernels/quantize/grid.h"
#include "kernels/quantize/scaled_weights.h"
#include "kernels/table.h"
#include "support/memory.h"

namespace foothill {

/// The scales and offsets of some groups and columns of weights, as floats.
class FactorBlock {
 public:
  /// `largest` counts groups and columns. Unless `any_order`, columns are contiguous, and padded to
  /// whole runs.
  FactorBlock(const KernelTable& table, const ScaledWeights& weights, BlockShape largest,
              bool any_order = false);

  void read(std::int64_t group, std::int64_t groups, std::int64_t column, std::int64_t columns);

  /// 1 where the weights have none.
  float* scales() const { return memory_.data<float>(); }
  /// Null if the weights have none.
  float* offsets() const { return weights_.offsets ? scales() + size_ : nullptr; }
  /// The floats of either that the last read() spans, with their padding.
  std::int64_t size() const { return used_; }
  std::int64_t group_stride() const { return by_column_ ? 1 : stride_; }
  std::int64_t column_stride() const { return by_column_ ? stride_ : 1; }

 private:
  void read_line(const GroupFactors& factors, std::int64_t group, std::int64_t column,
                 std::int64_t count, float* out) const;

  const KernelTable& table_;
  const ScaledWeights& weights_;
  bool by_column_;  ///< Each column's groups are contiguous.
  std::int64_t stride_;
  std::int64_t size_;
  std::int64_t used_ = 0;
  Scratch memory_;
};

}  // namespace foothill
