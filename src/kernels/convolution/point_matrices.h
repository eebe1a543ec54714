#pragma once

#include <cstdint>
#include <vector>

#include "kernels/convolution/steps.h"
#include "kernels/gemm/microkernel.h"
#include "support/integers.h"
#include "support/memory.h"

namespace foothill::convolution {

/// A float32 matrix for each of Winograd's points. The transforms write and read it by lines: 16
/// columns of one row.
class PointMatrices {
 public:
  /// As a left operand of a kernel with one float32 to a word.
  static PointMatrices left(const Microkernel& kernel, std::int64_t points, std::int64_t rows,
                            std::int64_t columns) {
    return {points,
            rows,
            kernel.rows,
            kLineWords,
            left_stride(kernel, columns) / kWordBytes,
            kernel.rows * kLineWords,
            left_bytes(kernel, rows, columns) / kWordBytes};
  }

  /// As a right operand.
  static PointMatrices right(const Microkernel& kernel, std::int64_t points, std::int64_t rows,
                             std::int64_t columns) {
    const std::int64_t panel = right_stride(kernel, rows) / kWordBytes;
    return {points,
            round_up(rows, kLineWords),
            INT32_MAX,
            kLineWords,
            panel,
            panel,
            ceil_div(round_up(columns, kernel.columns), kPanelColumns) * panel};
  }

  /// By rows.
  static PointMatrices plain(std::int64_t points, std::int64_t rows, std::int64_t columns) {
    const std::int64_t stride = round_up(columns, kLineWords);
    return {points, rows, INT32_MAX, stride, stride, kLineWords, rows * stride};
  }

  /// The lines from a row and a column on, as items of a transform.
  Points lines(std::int64_t row, std::int64_t column, std::int64_t first_point = 0) const {
    return {at(first_point, column), rows_.data() + row, point_stride_};
  }

  float* at(std::int64_t point, std::int64_t column = 0) const {
    return memory_.data<float>() + point * point_stride_ + column / kLineWords * line_stride_;
  }
  /// In floats: from one panel, or one plain row, to the next.
  std::int64_t stride() const { return stride_; }
  Panels panels(std::int64_t point) const {
    return {reinterpret_cast<std::byte*>(at(point)), stride_ * kWordBytes};
  }
  /// A point's memory, to fetch.
  Matrix memory(std::int64_t point) const { return {at(point), DType::kFloat32, 1, point_stride_}; }

 private:
  PointMatrices(std::int64_t points, std::int64_t rows, std::int64_t panel_rows,
                std::int64_t row_stride, std::int64_t stride, std::int64_t line_stride,
                std::int64_t floats)
      : rows_(rows),
        stride_(stride),
        line_stride_(line_stride),
        // An odd number of lines keeps the points out of each other's cache sets.
        point_stride_(floats | kLineWords),
        memory_(points * point_stride_ * kWordBytes) {
    for (std::int64_t row = 0; row < rows; ++row) {
      rows_[row] = row / panel_rows * stride + row % panel_rows * row_stride;
    }
  }

  std::vector<std::int64_t> rows_;
  std::int64_t stride_;
  std::int64_t line_stride_;
  std::int64_t point_stride_;
  Scratch memory_;
};

}  // namespace foothill::convolution
