// The types that tensors hold. Instructions compute in float32 or int64, so that each is written
// twice at most, and not once for each type.

#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "foothill/matrix.h"

namespace foothill::aicore {

enum class Element : std::uint8_t {
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
};

using Bytes = std::vector<std::byte>;
using Floats = std::vector<float>;
using Integers = std::vector<std::int64_t>;
/// The unsigned form is for what the signed one cannot hold. decode() gives a uint64's bits,
/// signed.
using Scalar = std::variant<std::int64_t, std::uint64_t, double>;

std::string_view name(Element type);
Element element_named(std::string_view word);
std::int64_t size_of(Element type);
constexpr bool is_float(Element type) { return type >= Element::kFloat16; }
constexpr bool is_unsigned(Element type) {
  return !is_float(type) && static_cast<int>(type) % 2 == 1;
}

/// The kernel library's name for int8, int32 or a float type.
DType kernel_dtype(Element type);

class ElementSet {
 public:
  constexpr ElementSet(std::initializer_list<Element> types) {
    for (const Element type : types) bits_ |= 1U << static_cast<unsigned>(type);
  }

  constexpr bool has(Element type) const { return (bits_ >> static_cast<unsigned>(type) & 1) != 0; }
  constexpr ElementSet operator|(ElementSet other) const {
    other.bits_ |= bits_;
    return other;
  }

  /// Such as "int32, float16 or float32".
  std::string listed() const;

 private:
  unsigned bits_ = 0;
};

Floats to_floats(const Bytes& bytes, Element type);
/// Rounds to even. `type` is a float type, or int8, which saturates.
Bytes from_floats(const Floats& values, Element type);

Integers to_integers(const Bytes& bytes, Element type);
/// Keeps the low bits.
Bytes from_integers(const Integers& values, Element type);

/// Drops the fraction and saturates. NaN becomes 0.
std::int64_t saturate(long double value, Element type);

/// `count` copies of a value, converted as C++ would.
Bytes encode(Scalar value, Element type, std::int64_t count = 1);
std::vector<Scalar> decode(const Bytes& bytes, Element type);

}  // namespace foothill::aicore
