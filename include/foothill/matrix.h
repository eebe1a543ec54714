#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace foothill {

/// An element type. Four-bit elements are two to a byte, the first in the low half.
enum class DType : std::uint8_t { kInt4, kInt8, kInt32, kFloat16, kBFloat16, kFloat32 };

std::string_view name(DType dtype);

constexpr int bits(DType dtype) {
  switch (dtype) {
    case DType::kInt4:
      return 4;
    case DType::kInt8:
      return 8;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 16;
    default:
      return 32;
  }
}

/// The distance in bytes that `elements` elements span, rounded down.
constexpr std::int64_t bytes(DType dtype, std::int64_t elements) {
  return elements * bits(dtype) / 8;
}

/// A view of a matrix that somebody else owns. Strides count elements, and one of them must be 1.
/// The other must be even for four-bit elements.
template <class Void>
struct BasicMatrix {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  /// The byte that holds an element.
  auto* at(std::int64_t row, std::int64_t column) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    return static_cast<Byte*>(data) + bytes(dtype, row * row_stride + column * column_stride);
  }

  BasicMatrix block(std::int64_t row, std::int64_t column, std::int64_t height,
                    std::int64_t width) const {
    return {at(row, column), dtype, height, width, row_stride, column_stride};
  }

  BasicMatrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  operator BasicMatrix<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {data, dtype, rows, columns, row_stride, column_stride};
  }
};

using Matrix = BasicMatrix<const void>;
using MutableMatrix = BasicMatrix<void>;

/// A view of one value for each row or column of a matrix. Without data it stands for "none"; with
/// a stride of 0, for one value that all share.
struct Vector {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t stride = 1;

  explicit operator bool() const { return data != nullptr; }
};

}  // namespace foothill
