// The types of Triton's IR. Integers have no sign: each operation says how it reads them.

#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "foothill/error.h"

namespace foothill::triton {

/// Thrown for what a kernel may do on a chip, but not here.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// A boolean is a byte that holds 0 or 1, and a pointer is a 64-bit address.
enum class Element : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kPointer,
  kE4M3,
  kE5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

constexpr bool is_float(Element element) { return element >= Element::kE4M3; }
/// Whether it is a float that is computed in float32.
constexpr bool is_narrow(Element element) {
  return is_float(element) && element < Element::kFloat32;
}

inline constexpr std::array<std::int8_t, 12> kElementSizes{1, 1, 2, 4, 8, 8, 1, 1, 2, 2, 4, 8};

constexpr std::int64_t size_of(Element element) {
  return kElementSizes[static_cast<std::size_t>(element)];
}

/// Calls `function.operator()<T>()` with the signed integer of `size` bytes.
template <class Function>
auto with_integer(std::int64_t size, const Function& function) {
  switch (size) {
    case 1:
      return function.template operator()<std::int8_t>();
    case 2:
      return function.template operator()<std::int16_t>();
    case 4:
      return function.template operator()<std::int32_t>();
    default:
      return function.template operator()<std::int64_t>();
  }
}

inline constexpr int kMaxRank = 8;
inline constexpr std::int64_t kMaxElements = 1 << 20;

/// One number for each axis, and 0 beyond the rank.
using PerAxis = std::array<std::int64_t, kMaxRank>;

/// A scalar has rank 0.
struct Shape {
  int rank = 0;
  PerAxis sizes{};

  std::int64_t operator[](int axis) const { return sizes[axis]; }
  bool operator==(const Shape&) const = default;

  /// The product of the sizes from axis `first` up to `end`.
  std::int64_t product(int first, int end) const {
    std::int64_t product = 1;
    for (int axis = first; axis < end; ++axis) product *= sizes[axis];
    return product;
  }
  std::int64_t count() const { return product(0, rank); }
};

/// A block pointer or a tensor descriptor is held as a block of this many addresses' size.
inline constexpr std::int64_t kWindowWords = 3 + 3 * kMaxRank;

struct Type {
  Element element = Element::kInt32;
  Shape shape = {};
  Element pointee = Element::kInt8;
  bool is_window = false;  ///< A block pointer or a tensor descriptor.

  bool operator==(const Type&) const = default;
  std::int64_t bytes() const { return shape.count() * size_of(element); }
};

}  // namespace foothill::triton
