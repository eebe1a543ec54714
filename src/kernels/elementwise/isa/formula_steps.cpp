#include "kernels/simd/elementary.h"
#include "kernels/simd/elements.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;
using enum Formula;

template <Formula kFormula>
FOOTHILL_INLINE Floats value_of(const Floats* operands) {
  [[maybe_unused]] const auto one_if = [](Ints holds) { return holds ? splat(1.0F) : Floats{}; };
  const Floats a = operands[0];
  [[maybe_unused]] const Floats b = operands[1 % arity(kFormula)];
  [[maybe_unused]] const Floats c = operands[2 % arity(kFormula)];
  [[maybe_unused]] const Floats d = operands[3 % arity(kFormula)];
  if constexpr (kFormula == kAbs) return abs(a);
  if constexpr (kFormula == kSqrt) return sqrt(a);
  if constexpr (kFormula == kRsqrt) return 1.0F / sqrt(a);
  if constexpr (kFormula == kMultiply) return a * b;
  if constexpr (kFormula == kDivide) return a / b;
  if constexpr (kFormula == kMaximum) return is_nan(a) ? a : max(a, b);
  if constexpr (kFormula == kMinimum) return is_nan(a) ? a : min(a, b);
  if constexpr (kFormula == kSigmoidGradient) return a * (1.0F - b) * b;
  if constexpr (kFormula == kTanhGradient) return a * multiply_add(-b, b, splat(1.0F));
  if constexpr (kFormula == kLess) return one_if(a < b);
  if constexpr (kFormula == kLessEqual) return one_if(a <= b);
  if constexpr (kFormula == kEqual) return one_if(a == b);
  if constexpr (kFormula == kNotEqual) return one_if(a != b);
  if constexpr (kFormula == kAdd) return multiply_add(b, c, a);
  if constexpr (kFormula == kProduct) return a * b * c;
  if constexpr (kFormula == kLerp) {
    const Ints is_near_a = abs(c) < 0.5F;
    return multiply_add(is_near_a ? c : c - 1.0F, b - a, is_near_a ? a : b);
  }
  if constexpr (kFormula == kClamp) return min(c, max(b, a));
  if constexpr (kFormula == kSelect) return a != 0.0F ? b : c;
  if constexpr (kFormula == kThreshold) return a <= b ? Floats{} : c;
  if constexpr (kFormula == kLeaky) return a > 0.0F ? b : b * c;
  if constexpr (kFormula == kHuber) {
    const Floats distance = abs(a - b);
    return distance < c ? 0.5F * distance * distance / c : distance - 0.5F * c;
  }
  if constexpr (kFormula == kAddProduct) return multiply_add(d * b, c, a);
  if constexpr (kFormula == kAddQuotient) return a + d * b / c;
  if constexpr (kFormula == kScaledDifference) return (a - b) * c * d;
}

/// Twice kLanes elements. Of bfloat16 they are the even and the odd ones, so no lane is moved.
struct TwoVectors {
  Floats first;
  Floats second;
};

template <DType kType>
FOOTHILL_INLINE TwoVectors load_two(const std::byte* address) {
  if constexpr (kType == kBFloat16) {
    const auto pairs = load<Words>(address);
    return {as<Floats>(pairs << 16), as<Floats>(pairs & 0xFFFF0000)};
  } else {
    return {load_floats<kType>(address), load_floats<kType>(address + bytes(kType, kLanes))};
  }
}

template <DType kType, bool kIsExact>
FOOTHILL_INLINE void store_two(std::byte* address, TwoVectors x) {
  if constexpr (kType == kBFloat16) {
    const auto rounded = [](Floats value) {
      const auto word = as<Words>(value);
      return kIsExact ? word : (word + 0x7FFF + (word >> 16 & 1)) | as<Words>(is_nan(value));
    };
    store(address, rounded(x.first) >> 16 | (rounded(x.second) & 0xFFFF0000));
  } else {
    store_floats<kType>(address, x.first);
    store_floats<kType>(address + bytes(kType, kLanes), x.second);
  }
}

/// `length` bytes of each operand, in whole steps. One without an address is in `constants`.
template <Formula kFormula, DType kType>
[[gnu::noinline]] void evaluate_run(const std::byte* const* addresses, const float* constants,
                                    std::byte* out, std::int64_t length) {
  constexpr int kArity = arity(kFormula);
  constexpr bool kIsExact = kFormula >= kLess && kFormula <= kNotEqual;
  const std::byte* in[kArity];
  Floats shared[kArity];
  FOOTHILL_UNROLL
  for (int j = 0; j < kArity; ++j) {
    in[j] = addresses[j];
    shared[j] = splat(constants[j]);
  }
  for (std::int64_t i = 0; i < length; i += bytes(kType, 2 * kLanes)) {
    Floats first[kArity];
    Floats second[kArity];
    FOOTHILL_UNROLL
    for (int j = 0; j < kArity; ++j) {
      const TwoVectors x = in[j] ? load_two<kType>(in[j] + i) : TwoVectors{shared[j], shared[j]};
      first[j] = x.first;
      second[j] = x.second;
    }
    store_two<kType, kIsExact>(out + i, {value_of<kFormula>(first), value_of<kFormula>(second)});
  }
}

using Run = void (*)(const std::byte* const*, const float*, std::byte*, std::int64_t);

template <int... kIndex>
Run find_run(Formula formula, DType dtype, std::integer_sequence<int, kIndex...> /*formulas*/) {
  Run found = nullptr;
  with_float_type(dtype, [&]<DType kType> {
    static constexpr Run kRuns[] = {evaluate_run<static_cast<Formula>(kIndex), kType>...};
    found = kRuns[static_cast<int>(formula)];
  });
  return found;
}

void evaluate(TileSize size, Formula formula, DType dtype, const Tile* in, Tile out) {
  constexpr int kMaxArity = arity(kScaledDifference);
  const Run run = find_run(
      formula, dtype, std::make_integer_sequence<int, static_cast<int>(kScaledDifference) + 1>{});
  const int count = arity(formula);
  const std::int64_t element = bytes(dtype, 1);
  const std::int64_t rest = size.columns % (2 * kLanes) * element;
  const std::int64_t whole = size.columns * element - rest;
  alignas(kVectorBytes) std::byte padded[kMaxArity + 1][2 * kVectorBytes];
  if (rest != 0) std::memset(padded, 0, sizeof padded);
  for (std::int64_t row = 0; row < size.rows; ++row) {
    const std::byte* addresses[kMaxArity] = {};
    float constants[kMaxArity] = {};
    for (int j = 0; j < count; ++j) {
      if (in[j].column_stride == 0) {
        constants[j] = load<float>(in[j].data + row * in[j].row_stride * bytes(kFloat32, 1));
      } else {
        addresses[j] = in[j].data + row * in[j].row_stride * element;
      }
    }
    std::byte* to = out.data + row * out.row_stride * element;
    run(addresses, constants, to, whole);
    if (rest == 0) continue;
    for (int j = 0; j < count; ++j) {
      if (addresses[j] == nullptr) continue;
      std::memcpy(padded[j], addresses[j] + whole, rest);
      addresses[j] = padded[j];
    }
    run(addresses, constants, padded[kMaxArity], rest);
    std::memcpy(to + whole, padded[kMaxArity], rest);
  }
}

std::uint16_t* halves_of(Tile tile, std::int64_t row) {
  return reinterpret_cast<std::uint16_t*>(tile.data) + row * tile.row_stride;
}

void look_up(TileSize size, const std::uint16_t* values, Tile x, Tile out) {
  for (std::int64_t row = 0; row < size.rows; ++row) {
    const std::uint16_t* from = halves_of(x, row);
    std::uint16_t* to = halves_of(out, row);
    std::int64_t i = 0;
    // Four to a load and a store, of which a core has fewer than of shifts.
    for (; i + 4 <= size.columns; i += 4) {
      const auto keys = load<std::uint64_t>(from + i);
      std::uint64_t found = 0;
      FOOTHILL_UNROLL
      for (int shift = 0; shift < 64; shift += 16) {
        found |= std::uint64_t{values[keys >> shift & 0xFFFF]} << shift;
      }
      store(to + i, found);
    }
    for (; i < size.columns; ++i) to[i] = values[from[i]];
  }
}

void scale_by(TileSize size, const float* factors, DType dtype, Tile x, Tile y, Tile out) {
  with_constant<kFloat16, kBFloat16>(dtype, [&]<DType kType> {
    for (std::int64_t row = 0; row < size.rows; ++row) {
      const std::uint16_t* keys = halves_of(x, row);
      const std::uint16_t* from = halves_of(y, row);
      std::uint16_t* to = halves_of(out, row);
      for_each_vector(size.columns, [=](std::int64_t i, auto count) {
        const Floats found = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
          return Floats{(kLane < count ? factors[keys[i + kLane]] : 0.0F)...};
        }(std::make_integer_sequence<int, kLanes>{});
        store_floats<kType>(to, i, count, found * load_floats<kType>(from, i, count));
      });
    }
  });
}

}  // namespace

void install_formula_steps(KernelTable& table) {
  table.tile.evaluate = evaluate;
  table.tile.look_up = look_up;
  table.tile.scale_by = scale_by;
}

}  // namespace foothill::FOOTHILL_TARGET
