// What the vector unit computes, on dense arrays and with no thought of where they lie.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "aicore/element.h"

namespace foothill::aicore {

enum class Operation : std::uint8_t {
  kCopy,
  kAbs,
  kRelu,
  kExp,
  kLn,
  kSqrt,
  kRsqrt,
  kReciprocal,
  kTanh,
  kErf,
  kSigmoid,
  kSilu,
  kGelu,
  kNot,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kAddRelu,
  kSubRelu,
  kLeakyRelu,
  kAnd,
  kOr,
  kShiftLeft,
  kShiftRight,
  kMulAddDst,    ///< a * b + c
  kFusedMulAdd,  ///< a * c + b
};

/// Floats are computed in float32 and rounded to even; integers wrap around. The operands that the
/// operation takes have one length.
Bytes compute(Operation operation, Element type, const Bytes& a, const Bytes& b = {},
              const Bytes& c = {});

enum class Rounding : std::uint8_t { kNone, kRint, kFloor, kCeil, kRound, kTrunc, kOdd };
Rounding rounding_named(std::string_view word);

/// Integer results saturate. From a float type to itself, it rounds to whole numbers.
Bytes convert(const Bytes& in, Element from, Element to, Rounding rounding);

enum class Comparison : std::uint8_t { kLt, kGt, kEq, kLe, kGe, kNe };
Comparison comparison_named(std::string_view word);

std::vector<bool> compare_values(Comparison comparison, Element type, const Bytes& a,
                                 const Bytes& b);

/// Adds neighbours until one value is left, rounding to `type` each time.
float tree_sum(Floats values, Element type);

/// The place of the first largest or smallest value. NaN beats every number.
std::int64_t find_extreme(const Floats& values, bool largest);

}  // namespace foothill::aicore
