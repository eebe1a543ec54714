#include "kernels/simd/elements.h"
#include "kernels/simd/math.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;

template <class T, int kCount>
struct Several {
  T at[kCount];
};
template <int kCount>
using Inputs = Several<const void*, kCount>;
template <int kCount>
using Outputs = Several<void*, kCount>;
template <int kCount>
using Values = Several<Floats, kCount>;

/// Rounds to bfloat16, which ends up in the high half of each lane.
FOOTHILL_INLINE Words round_high_halves(Floats x) {
  const auto word = as<Words>(x);
  return is_nan(x) ? splat(0x7FC00000U) : word + 0x7FFF + (word >> 16 & 1);
}

/// Fills the outputs with `function` of the inputs, element by element.
template <DType kType, int kIn, int kOut, class Function>
[[gnu::flatten]] FOOTHILL_INLINE void map(Inputs<kIn> in, Outputs<kOut> out, std::int64_t length,
                                          const Function& function) {
  std::int64_t done = 0;
  if constexpr (kType == kBFloat16) {
    // The even and the odd elements widen within their lanes, so no lane is moved.
    constexpr std::uint32_t kHigh = 0xFFFF0000;
    for (; done + 2 * kLanes <= length; done += 2 * kLanes) {
      Values<kIn> even;
      Values<kIn> odd;
      FOOTHILL_UNROLL
      for (int j = 0; j < kIn; ++j) {
        const auto pairs = load<Words>(static_cast<const std::uint16_t*>(in.at[j]) + done);
        even.at[j] = as<Floats>(pairs << 16);
        odd.at[j] = as<Floats>(pairs & kHigh);
      }
      const Values<kOut> low = function(even.at);
      const Values<kOut> high = function(odd.at);
      FOOTHILL_UNROLL
      for (int j = 0; j < kOut; ++j) {
        store(static_cast<std::uint16_t*>(out.at[j]) + done,
              round_high_halves(low.at[j]) >> 16 | (round_high_halves(high.at[j]) & kHigh));
      }
    }
  }
  for_each_vector(length - done, [&](std::int64_t i, auto count) {
    Values<kIn> x;
    FOOTHILL_UNROLL
    for (int j = 0; j < kIn; ++j) x.at[j] = load_floats<kType>(in.at[j], done + i, count);
    const Values<kOut> y = function(x.at);
    FOOTHILL_UNROLL
    for (int j = 0; j < kOut; ++j) store_floats<kType>(out.at[j], done + i, count, y.at[j]);
  });
}

struct Sigmoid {
  Floats value;
  Floats slope;
};

/// The exponential is of minus the magnitude, so it cannot overflow.
FOOTHILL_INLINE Sigmoid sigmoid(Floats z) {
  const Floats power = exp2(abs(z) * -kLog2E);
  const Floats above = 1.0F / (1.0F + power);
  const Floats below = power * above;
  return {z < 0.0F ? below : above, below * above};
}

/// All the smooth kind but the exact GELU are `x * sigmoid(x * (linear + cubic * x^2))`.
template <ActivationKind kKind>
constexpr float kLinear = kKind == ActivationKind::kSilu       ? 1.0F
                          : kKind == ActivationKind::kFastGelu ? 1.702F
                                                               : 1.59576912F;
constexpr float kCubic = 0.0713548163F;

template <ActivationKind kKind>
FOOTHILL_INLINE Floats gain(Floats x, float cubic) {
  const Floats linear = splat(kLinear<kKind>);
  return kKind == ActivationKind::kGeluTanh ? multiply_add(x * x, splat(cubic), linear) : linear;
}

template <ActivationKind kKind>
FOOTHILL_INLINE Floats value_at(Floats x) {
  if constexpr (kKind == ActivationKind::kRelu) {
    return max(Floats{}, x);
  } else if constexpr (kKind == ActivationKind::kGeluErf) {
    Floats one[] = {x};
    gelu(one, kErfTail);
    return one[0];
  } else {
    return x * sigmoid(x * gain<kKind>(x, kCubic)).value;
  }
}

template <ActivationKind kKind>
FOOTHILL_INLINE Floats slope_at(Floats x) {
  if constexpr (kKind == ActivationKind::kGeluErf) {
    constexpr float kPeakDensity = 0.39894228F;
    Floats tail = abs(x) < 6.0F ? polynomial(kErfTail, abs(x)) : Floats{};
    FOOTHILL_UNROLL
    for (int i = 0; i < 4; ++i) tail *= tail;
    const Floats density = exp2(x * x * (-0.5F * kLog2E)) * kPeakDensity;
    return multiply_add(x, density, x > 0.0F ? 1.0F - tail : tail);
  } else {
    const Sigmoid gate = sigmoid(x * gain<kKind>(x, kCubic));
    return multiply_add(x * gate.slope, gain<kKind>(x, 3 * kCubic), gate.value);
  }
}

template <ActivationKind kKind, DType kType>
void activate_as(const void* x, void* out, std::int64_t count) {
  map<kType>(Inputs<1>{x}, Outputs<1>{out}, count,
             [](const Floats* v) { return Values<1>{value_at<kKind>(v[0])}; });
}

void activate(ActivationKind kind, DType dtype, const void* x, void* out, std::int64_t count) {
  using enum ActivationKind;
  with_constant<kRelu, kSilu, kFastGelu, kGeluErf, kGeluTanh>(kind, [&]<ActivationKind kKind> {
    with_float_type(dtype, [&]<DType kType> { activate_as<kKind, kType>(x, out, count); });
  });
}

template <ActivationKind kKind, DType kType>
void differentiate_as(const void* x, const void* dy, void* dx, std::int64_t count) {
  map<kType>(Inputs<2>{x, dy}, Outputs<1>{dx}, count,
             [](const Floats* v) { return Values<1>{slope_at<kKind>(v[0]) * v[1]}; });
}

void differentiate(ActivationKind kind, DType dtype, const void* x, const void* dy, void* dx,
                   std::int64_t count) {
  using enum ActivationKind;
  with_constant<kFastGelu, kGeluErf, kGeluTanh>(kind, [&]<ActivationKind kKind> {
    with_float_type(dtype, [&]<DType kType> { differentiate_as<kKind, kType>(x, dy, dx, count); });
  });
}

void swiglu(DType dtype, const void* gate, const void* up, void* out, std::int64_t count) {
  with_float_type(dtype, [&]<DType kType> {
    map<kType>(Inputs<2>{gate, up}, Outputs<1>{out}, count, [](const Floats* v) {
      return Values<1>{value_at<ActivationKind::kSilu>(v[0]) * v[1]};
    });
  });
}

void swiglu_backward(DType dtype, const void* gate, const void* up, const void* dy, void* dgate,
                     void* dup, std::int64_t count) {
  with_float_type(dtype, [&]<DType kType> {
    map<kType>(Inputs<3>{gate, up, dy}, Outputs<2>{dgate, dup}, count, [](const Floats* v) {
      const Sigmoid s = sigmoid(v[0]);
      return Values<2>{multiply_add(v[0], s.slope, s.value) * v[1] * v[2], v[0] * s.value * v[2]};
    });
  });
}

template <DType kType>
void rotate_neighbours(RotaryRow row, std::int64_t length) {
  const Words even_signs = as<Words>(~lane_indices()) << 31;
  for_each_vector(length, [&](std::int64_t i, auto count) {
    const Floats x = load_floats<kType>(row.x, i, count);
    const auto partners = as<Words>(shuffle<std::uint32_t, SwapRule<1>>(x, x));
    const Floats rotated =
        as<Floats>(partners ^ even_signs) * load_floats<kType>(row.sin, i, count);
    store_floats<kType>(row.out, i, count,
                        multiply_add(x, load_floats<kType>(row.cos, i, count), rotated));
  });
}

template <DType kType>
void rotate_halves(RotaryRow row, std::int64_t span, std::int64_t length) {
  const std::int64_t half = bytes(kType, span);
  for (std::int64_t a = 0; a < bytes(kType, length); a += 2 * half) {
    const auto* x = static_cast<const std::byte*>(row.x) + a;
    const auto* cos = static_cast<const std::byte*>(row.cos) + a;
    const auto* sin = static_cast<const std::byte*>(row.sin) + a;
    auto* out = static_cast<std::byte*>(row.out) + a;
    map<kType>(Inputs<6>{x, x + half, cos, cos + half, sin, sin + half},
               Outputs<2>{out, out + half}, span, [](const Floats* v) {
                 return Values<2>{multiply_add(v[0], v[2], -(v[1] * v[4])),
                                  multiply_add(v[1], v[3], v[0] * v[5])};
               });
  }
}

void rotate(DType dtype, const RotaryRow& row, std::int64_t span, std::int64_t count) {
  with_float_type(dtype, [&]<DType kType> {
    span == 1 ? rotate_neighbours<kType>(row, count) : rotate_halves<kType>(row, span, count);
  });
}

void mix(DType dtype, const WeightedRow* rows, std::int64_t row_count, void* out,
         std::int64_t length) {
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      Floats sum = {};
      for (std::int64_t j = 0; j < row_count; ++j) {
        sum = multiply_add(load_floats<kType>(rows[j].data, i, count), splat(rows[j].weight), sum);
      }
      store_floats<kType>(out, i, count, sum);
    });
  });
}

}  // namespace

void install_element_steps(KernelTable& table) {
  table.element = {activate, differentiate, swiglu, swiglu_backward, rotate, mix};
}

}  // namespace foothill::FOOTHILL_TARGET
