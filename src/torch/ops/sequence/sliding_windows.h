#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Weighted sums over `count` windows of float32 tokens, `stride` apart. Each is as long as the
/// first dimension of the weight.
struct SlidingWindows {
  c10::SymInt count;
  std::int64_t stride = 1;

  /// The token at one place of each window.
  Tensor tap(const Tensor& x, std::int64_t place) const {
    return x.slice_symint(0, place, count * stride + place, stride);
  }

  Tensor sums(const Tensor& x, const Tensor& weight) const {
    Tensor sum = tap(x, 0).mul(weight[0]);
    for (std::int64_t i = 1; i < weight.sym_size(0); ++i) sum = sum.addcmul(tap(x, i), weight[i]);
    return sum;
  }

  void add_gradients(const Tensor& dy, const Tensor& x, const Tensor& weight, const Tensor& dx,
                     const Tensor& dw) const {
    for (std::int64_t i = 0; i < weight.sym_size(0); ++i) {
      tap(dx, i).addcmul_(dy, weight[i]);
      dw[i].add_(dy.mul(tap(x, i)).sum_to_size_symint(weight[i].sym_sizes()));
    }
  }
};

}  // namespace foothill::npu
