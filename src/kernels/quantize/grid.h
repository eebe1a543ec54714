#pragma once

#include <array>
#include <cstdint>

#include "kernels/quantize/steps.h"

namespace foothill {

/// Rows are worked on in pieces of this many elements, which stay in the L1 cache as float32.
inline constexpr std::int64_t kPiece = 4096;
using PieceBuffer = std::array<float, kPiece + kBroadcastPadding>;

/// The blocks at the bottom and right edges of a matrix may be smaller.
struct BlockShape {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

/// A view of one value for each block of a matrix. Without data it stands for "none". A stride of 0
/// shares a value along that axis.
struct Grid {
  const float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  BlockShape block = {};

  static Grid shared(const float* value) { return {value}; }
  static Grid per_row(const float* values) { return {values, 1, 0}; }
  static Grid per_column(const float* values) { return {values, 0, 1}; }

  explicit operator bool() const { return data != nullptr; }

  Grid transposed() const { return {data, column_stride, row_stride, {block.columns, block.rows}}; }

  /// The value for an element.
  const float* at(std::int64_t row, std::int64_t column) const {
    return data + row / block.rows * row_stride + column / block.columns * column_stride;
  }

  /// The values for up to kPiece elements of a row. They may lie in `buffer`.
  Factors piece(const QuantizeTable& steps, std::int64_t row, std::int64_t column,
                std::int64_t count, PieceBuffer& buffer) const {
    if (data == nullptr) return {};
    const float* first = at(row, column);
    const std::int64_t in_first_block = block.columns - column % block.columns;
    if (column_stride == 0 || count <= in_first_block) return {first, true};
    if (block.columns == 1 && column_stride == 1) return {first};
    steps.broadcast(first, column_stride, in_first_block, block.columns, count, buffer.data());
    return {buffer.data()};
  }
};

}  // namespace foothill
