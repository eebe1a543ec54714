#include "kernels/views.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/table.h"
#include "support/check.h"

namespace foothill {
namespace {

template <class T>
void copy_strided(const void* in, std::int64_t stride, std::int64_t count, void* out) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<T*>(out) + i, static_cast<const T*>(in) + i * stride, sizeof(T));
  }
}

}  // namespace

Matrix checked_view(const char* function, const char* argument, Matrix matrix) {
  require(matrix.rows >= 0 && matrix.columns >= 0, function, ": ", argument,
          " must have no negative size, but got ", matrix.rows, " x ", matrix.columns);
  if (matrix.rows == 0 || matrix.columns == 0)
    return {nullptr, matrix.dtype, matrix.rows, matrix.columns};
  require(matrix.data != nullptr, function, ": ", argument, " must have data, but got null");
  const bool nibbles = bits(matrix.dtype) < 8;
  if (!nibbles && matrix.columns == 1) matrix.column_stride = 1;
  if (!nibbles && matrix.rows == 1 && matrix.column_stride != 1) matrix.row_stride = 1;
  require(matrix.row_stride == 1 || matrix.column_stride == 1, function, ": ", argument,
          " must have a stride of 1, but got ", matrix.row_stride, " and ", matrix.column_stride);
  const std::int64_t other = matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride;
  require(!nibbles || other % 2 == 0, function, ": ", argument, " is ", name(matrix.dtype),
          " and must have an even stride, but got ", other);
  return matrix;
}

void gather(const KernelTable& table, const Vector& vector, std::int64_t count, DType to,
            void* out) {
  const auto write = [&](const void* in, std::int64_t first, std::int64_t length) {
    void* target = static_cast<std::byte*>(out) + bytes(to, first);
    if (vector.dtype == to) {
      std::memcpy(target, in, bytes(to, length));
    } else {
      table.convert(in, vector.dtype, target, to, length);
    }
  };
  if (vector.stride == 1) return write(vector.data, 0, count);

  constexpr std::int64_t kChunk = 256;
  std::array<std::uint32_t, kChunk> dense;
  const int width = bits(vector.dtype);
  const auto copy = width == 8    ? copy_strided<std::uint8_t>
                    : width == 16 ? copy_strided<std::uint16_t>
                                  : copy_strided<std::uint32_t>;
  for (std::int64_t first = 0; first < count; first += kChunk) {
    const std::int64_t length = std::min(kChunk, count - first);
    if (first == 0 || vector.stride != 0) {
      copy(static_cast<const std::byte*>(vector.data) + bytes(vector.dtype, first * vector.stride),
           vector.stride, length, dense.data());
    }
    write(dense.data(), first, length);
  }
}

void copy_padded(const std::byte* source, std::int64_t stride, Rectangle valid, std::byte* out,
                 Rectangle whole) {
  const std::int64_t pitch = whole.bits / 8;
  const std::int64_t width = std::min(valid.bits, whole.bits);
  std::memset(out, 0, whole.rows * pitch);
  if (width <= 0) return;
  for (std::int64_t row = 0; row < std::min(valid.rows, whole.rows); ++row) {
    std::memcpy(out + row * pitch, source + row * stride, (width + 7) / 8);
    if (width % 8 != 0) out[row * pitch + width / 8] &= std::byte{0x0F};
  }
}

}  // namespace foothill
