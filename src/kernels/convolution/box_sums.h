#pragma once

#include <algorithm>

#include "kernels/convolution/window.h"
#include "support/integers.h"

namespace foothill::convolution {

/// A box's sums, as [row][phase][column].
class BoxSums {
 public:
  BoxSums(const Pass& pass, const Window& window, std::int64_t rows, std::int64_t columns)
      : pass_(pass),
        phases_(window.phases()),
        // An odd number of lines keeps the rows of a tile out of each other's cache sets.
        phase_stride_(round_up(columns, kColumnPadding) + (phases_ == 1 ? kLineWords : 0)),
        stride_(phases_ * phase_stride_ | kLineWords),
        memory_((rows * stride_ + kSpareFloats) * kWordBytes) {}

  void clear(std::int64_t rows, std::int64_t phase) const {
    for (std::int64_t row = 0; row < rows; ++row) std::fill_n(at(row, phase), phase_stride_, 0.0F);
  }

  float* at(std::int64_t row, std::int64_t phase) const {
    return memory_.data<float>() + row * stride_ + phase * phase_stride_;
  }
  std::int64_t stride() const { return stride_; }

  /// Writes `rows` channels of the target, from `first` on.
  void emit(const Operands& operands, std::span<const Run> runs, std::int64_t group,
            std::int64_t first, std::int64_t rows) const {
    const DType dtype = pass_.shape.dtype;
    pass_.table.convolution.window.emit(
        at(0, 0), phases_, phase_stride_, {runs, rows, stride_, pass_.target_pixels()},
        operands.bias + group * pass_.target_channels() + first, dtype,
        static_cast<std::byte*>(operands.target) + bytes(dtype, pass_.target_start(group, first)));
  }

 private:
  const Pass& pass_;
  std::int64_t phases_;
  std::int64_t phase_stride_;
  std::int64_t stride_;
  Scratch memory_;
};

}  // namespace foothill::convolution
