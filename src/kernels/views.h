#pragma once

#include <cstddef>
#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

struct KernelTable;

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32;
}

/// Throws unless `matrix` is what its type promises. Returns it with unit column stride wherever a
/// single row or column leaves the choice open.
Matrix checked_view(const char* function, const char* argument, Matrix matrix);

/// Writes `count` values of a vector as `to`, which is float32 or the vector's own type.
void gather(const KernelTable& table, const Vector& vector, std::int64_t count, DType to,
            void* out);

/// A rectangle of bytes. Widths count bits, because a row may end inside a byte.
struct Rectangle {
  std::int64_t rows;
  std::int64_t bits;
};

/// Copies the part `valid` of a strided source into a dense `whole`, and zeroes the rest.
void copy_padded(const std::byte* source, std::int64_t stride, Rectangle valid, std::byte* out,
                 Rectangle whole);

}  // namespace foothill
