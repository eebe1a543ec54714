#include "aicore/arithmetic.h"

#include <array>
#include <cmath>
#include <limits>

#include "aicore/text.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

float relu(float x) { return x < 0 ? 0 : x; }
float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

/// The tanh form, written with a sigmoid so that its tail does not cancel.
float gelu(float x) {
  constexpr float kTwiceRootTwoOverPi = 1.5957691216F;
  return x * sigmoid(kTwiceRootTwoOverPi * (x + 0.044715F * x * x * x));
}

float apply(Operation operation, float a, float b, float c) {
  using enum Operation;
  switch (operation) {
    case kAbs:
      return std::abs(a);
    case kRelu:
      return relu(a);
    case kExp:
      return std::exp(a);
    case kLn:
      return std::log(a);
    case kSqrt:
      return std::sqrt(a);
    case kRsqrt:
      return 1 / std::sqrt(a);
    case kReciprocal:
      return 1 / a;
    case kTanh:
      return std::tanh(a);
    case kErf:
      return std::erf(a);
    case kSigmoid:
      return sigmoid(a);
    case kSilu:
      return a * sigmoid(a);
    case kGelu:
      return gelu(a);
    case kAdd:
      return a + b;
    case kSub:
      return a - b;
    case kMul:
      return a * b;
    case kDiv:
      return a / b;
    case kMax:
      return a > b || std::isnan(a) ? a : b;
    case kMin:
      return a < b || std::isnan(a) ? a : b;
    case kAddRelu:
      return relu(a + b);
    case kSubRelu:
      return relu(a - b);
    case kLeakyRelu:
      // Both factors are ready, so the choice needs no branch on the data.
      return a * std::array{1.0F, b}[a < 0 ? 1 : 0];
    case kMulAddDst:
      return a * b + c;
    case kFusedMulAdd:
      return a * c + b;
    default:
      refuse("compute", {"the operation is not one for floats"});
  }
}

/// The operands have at most 32 bits.
std::int64_t apply(Operation operation, std::int64_t a, std::int64_t b) {
  using enum Operation;
  switch (operation) {
    case kAbs:
      return larger(a, -a);
    case kRelu:
      return larger(a, 0);
    case kNot:
      return ~a;
    case kAdd:
      return a + b;
    case kSub:
      return a - b;
    case kMul:
      return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * b);
    case kMax:
      return larger(a, b);
    case kMin:
      return smaller(a, b);
    case kAnd:
      return a & b;
    case kOr:
      return a | b;
    case kShiftLeft:
      return a << b;
    case kShiftRight:
      return a >> b;
    default:
      refuse("compute", {"the operation is not one for integers"});
  }
}

/// Holds every int64 and uint64 exactly.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

std::vector<Exact> to_exact(const Bytes& bytes, Element type) {
  if (is_float(type)) {
    const Floats values = to_floats(bytes, type);
    return {values.begin(), values.end()};
  }
  const Integers values = to_integers(bytes, type);
  if (type != Element::kUInt64) return {values.begin(), values.end()};
  const std::vector<std::uint64_t> magnitudes(values.begin(), values.end());
  return {magnitudes.begin(), magnitudes.end()};
}

Exact round_to_whole(Exact x, Rounding rounding) {
  switch (rounding) {
    case Rounding::kFloor:
      return std::floor(x);
    case Rounding::kCeil:
      return std::ceil(x);
    case Rounding::kRound:
      return std::round(x);
    case Rounding::kTrunc:
      return std::trunc(x);
    case Rounding::kOdd:
      return x == std::trunc(x) ? x : 2 * std::floor(x / 2) + 1;
    default:
      return std::rint(x);
  }
}

float round_to_float(Exact x, Element type, Rounding rounding) {
  if (x == 0 || !std::isfinite(x)) return static_cast<float>(x);
  const bool half = type == Element::kFloat16;
  const int fraction_bits = half ? 10 : type == Element::kBFloat16 ? 7 : 23;
  const int top_exponent = half ? 15 : 127;
  const int last_place = static_cast<int>(larger(std::ilogb(x), 1 - top_exponent)) - fraction_bits;
  const Exact rounded =
      std::ldexp(round_to_whole(std::ldexp(x, -last_place), rounding), last_place);
  const Exact largest = std::ldexp(2 - std::ldexp(Exact{1}, -fraction_bits), top_exponent);
  if (std::abs(rounded) <= largest) return static_cast<float>(rounded);
  const bool stays_finite = rounding == Rounding::kTrunc || rounding == Rounding::kOdd ||
                            rounding == (x > 0 ? Rounding::kFloor : Rounding::kCeil);
  return static_cast<float>(std::copysign(stays_finite ? largest : HUGE_VALL, x));
}

}  // namespace

Bytes compute(Operation operation, Element type, const Bytes& a, const Bytes& b, const Bytes& c) {
  if (operation == Operation::kCopy) return a;
  if (is_float(type)) {
    Floats x = to_floats(a, type);
    const Floats y = to_floats(b, type);
    const Floats z = to_floats(c, type);
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] = apply(operation, x[i], y.empty() ? 0 : y[i], z.empty() ? 0 : z[i]);
    }
    return from_floats(x, type);
  }
  Integers x = to_integers(a, type);
  const Integers y = to_integers(b, type);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = apply(operation, x[i], y.empty() ? 0 : y[i]);
  return from_integers(x, type);
}

Rounding rounding_named(std::string_view word) {
  static constexpr std::array<std::string_view, 7> kNames{
      "CAST_NONE", "CAST_RINT", "CAST_FLOOR", "CAST_CEIL", "CAST_ROUND", "CAST_TRUNC", "CAST_ODD"};
  return static_cast<Rounding>(index_of("round_mode", word, kNames));
}

Bytes convert(const Bytes& in, Element from, Element to, Rounding rounding) {
  const bool to_even = rounding == Rounding::kNone || rounding == Rounding::kRint;
  if (from == to && rounding == Rounding::kNone) return in;
  if (is_float(from) && is_float(to) && from != to && (to_even || to == Element::kFloat32)) {
    return from_floats(to_floats(in, from), to);
  }
  const std::vector<Exact> values = to_exact(in, from);
  if (is_float(to)) {
    Floats out(values.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = from == to ? static_cast<float>(round_to_whole(values[i], rounding))
                          : round_to_float(values[i], to, rounding);
    }
    return from_floats(out, to);
  }
  Integers out(values.size());
  for (std::size_t i = 0; i < out.size(); ++i) {
    out[i] = saturate(round_to_whole(values[i], rounding), to);
  }
  return from_integers(out, to);
}

Comparison comparison_named(std::string_view word) {
  static constexpr std::array<std::string_view, 6> kNames{"LT", "GT", "EQ", "LE", "GE", "NE"};
  return static_cast<Comparison>(index_of("cmp_mode", word, kNames));
}

std::vector<bool> compare_values(Comparison comparison, Element type, const Bytes& a,
                                 const Bytes& b) {
  const std::vector<Exact> left = to_exact(a, type);
  const std::vector<Exact> right = to_exact(b, type);
  std::vector<bool> holds(left.size());
  for (std::size_t i = 0; i < left.size(); ++i) {
    const Exact x = left[i];
    const Exact y = right[i];
    const std::array outcomes{(x < y), (x > y), x == y, x <= y, x >= y, x != y};
    holds[i] = outcomes[static_cast<std::size_t>(comparison)];
  }
  return holds;
}

float tree_sum(Floats values, Element type) {
  while (values.size() > 1) {
    if (values.size() % 2 != 0) values.push_back(0);
    for (std::size_t i = 0; i < values.size() / 2; ++i) {
      values[i] = values[2 * i] + values[2 * i + 1];
    }
    values.resize(values.size() / 2);
    if (type != Element::kFloat32) values = to_floats(from_floats(values, type), type);
  }
  return values.front();
}

std::int64_t find_extreme(const Floats& values, bool largest) {
  std::int64_t best = 0;
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (std::isnan(values[i])) return i;
    if (largest ? values[i] > values[best] : values[i] < values[best]) best = i;
  }
  return best;
}

}  // namespace foothill::aicore
