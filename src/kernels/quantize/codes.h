// The formats that values are quantised to.

#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace foothill {

/// Four-bit codes are two to a byte, the first in the low half.
enum class Code : std::uint8_t {
  kInt4,
  kInt8,
  kUInt8,
  kInt32,
  kE4M3,      ///< Has NaN and no infinities.
  kE5M2,      ///< Has both.
  kHiFloat8,  ///< Has both, and no negative zero. Its precision tapers away from 1.
  kE2M1,      ///< Has neither.
  kE1M2,      ///< Has neither.
  kE8M0,      ///< The powers of two, and NaN. See mx_scale() for its encoder.
};

struct CodeTraits {
  int bits;
  float lowest;
  float largest;
  // These describe the floats that have a fixed number of fraction bits.
  int fraction_bits = 0;
  int min_exponent = 0;  ///< Of a normal value.
  int top_exponent = 0;  ///< Of the largest value.
};

constexpr CodeTraits traits(Code code) {
  switch (code) {
    case Code::kInt4:
      return {4, -8, 7};
    case Code::kInt8:
      return {8, -128, 127};
    case Code::kUInt8:
      return {8, 0, 255};
    case Code::kInt32:
      return {32, -0x1p31F, 0x1.fffffep30F};
    case Code::kE4M3:
      return {8, -448, 448, 3, -6, 8};
    case Code::kE5M2:
      return {8, -57344, 57344, 2, -14, 15};
    case Code::kHiFloat8:
      return {8, -32768, 32768};
    case Code::kE2M1:
      return {4, -6, 6, 1, 0, 2};
    case Code::kE1M2:
      return {4, -1.75F, 1.75F, 2, 0, 0};
    default:
      return {8, 0x1p-127F, 0x1p127F};
  }
}

constexpr bool is_integer(Code code) { return code <= Code::kInt32; }

/// Integers always take kNearestEven, and HiFloat8 always rounds ties away from zero. Values out of
/// range saturate. NaN becomes 0 in a code that has no NaN.
enum class Rounding : std::uint8_t {
  kNearestEven,
  kNearestAway,
  kDown,
  kOverflowing,  ///< As kNearestEven, but HiFloat8 overflows to infinity.
};

/// A view of rows of codes, each of which starts at a whole byte.
template <class Void>
struct BasicCodes {
  Void* data = nullptr;
  Code code = Code::kInt8;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_bytes = (columns * traits(code).bits + 7) / 8;

  auto* at(std::int64_t row, std::int64_t column) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    return static_cast<Byte*>(data) + row * row_bytes + column * traits(code).bits / 8;
  }

  BasicCodes band(std::int64_t row, std::int64_t height) const {
    return {at(row, 0), code, height, columns, row_bytes};
  }
};

using Codes = BasicCodes<const void>;
using MutableCodes = BasicCodes<void>;

}  // namespace foothill
