#include "kernels/simd/map.h"
#include "kernels/simd/math.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;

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

/// Calls `function.operator()<kind, dtype>()` for an activation that can be a gate.
template <class Function>
FOOTHILL_INLINE void with_gate(ActivationKind kind, DType dtype, const Function& function) {
  using enum ActivationKind;
  with_constant<kSilu, kGeluErf, kGeluTanh>(kind, [&]<ActivationKind kKind> {
    with_float_type(dtype, [&]<DType kType> { function.template operator()<kKind, kType>(); });
  });
}

template <ActivationKind kKind, DType kType>
void gate_as(GluRun in, void* out, void* activated, std::int64_t count) {
  if (activated == nullptr) {
    return map<kType>(Inputs<2>{in.gate, in.linear}, Outputs<1>{out}, count,
                      [](const Floats* v) { return Values<1>{value_at<kKind>(v[0]) * v[1]}; });
  }
  map<kType>(Inputs<2>{in.gate, in.linear}, Outputs<2>{out, activated}, count, [](const Floats* v) {
    const Floats value = value_at<kKind>(v[0]);
    return Values<2>{value * v[1], value};
  });
}

void gate(ActivationKind kind, GluRun in, void* out, void* activated, std::int64_t count) {
  with_gate(kind, in.dtype, [&]<ActivationKind kKind, DType kType> {
    gate_as<kKind, kType>(in, out, activated, count);
  });
}

template <ActivationKind kKind, DType kType>
void gate_backward_as(GluRun in, const void* activated, const void* dy, Outputs<2> out,
                      std::int64_t count) {
  const bool is_given = activated != nullptr;
  map<kType>(Inputs<4>{in.gate, in.linear, dy, is_given ? activated : dy}, out, count,
             [=](const Floats* v) {
               return Values<2>{slope_at<kKind>(v[0]) * v[1] * v[2],
                                (is_given ? v[3] : value_at<kKind>(v[0])) * v[2]};
             });
}

void gate_backward(ActivationKind kind, GluRun in, const void* activated, const void* dy,
                   void* dgate, void* dlinear, std::int64_t count) {
  with_gate(kind, in.dtype, [&]<ActivationKind kKind, DType kType> {
    gate_backward_as<kKind, kType>(in, activated, dy, {dgate, dlinear}, count);
  });
}

void gate_clipped(Clipping how, const float* gate, const float* linear, float* out,
                  std::int64_t count) {
  const Floats limit = splat(how.limit);
  map<kFloat32>(Inputs<2>{gate, linear}, Outputs<1>{out}, count, [=](const Floats* v) {
    const Floats g = is_nan(limit) ? limit : min(limit, v[0]);
    return Values<1>{g * sigmoid(g * how.alpha).value * (min(limit, max(-limit, v[1])) + how.bias)};
  });
}

void swish(const float* z, float scale, DType to, void* out, std::int64_t length) {
  with_float_type(to, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const Floats value = load_floats<kFloat32>(z, i, count);
      store_floats<kType>(out, i, count, value * sigmoid(value * scale).value);
    });
  });
}

void swish_backward(float* z, float scale, DType dtype, const void* dy, std::int64_t length) {
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const Floats scaled = load_floats<kFloat32>(z, i, count) * scale;
      const Sigmoid s = sigmoid(scaled);
      const Floats slope = multiply_add(scaled, s.slope, s.value);
      store_floats<kFloat32>(z, i, count, slope * load_floats<kType>(dy, i, count));
    });
  });
}

template <int kParity>
struct AlternateRule {
  static constexpr int source(int lane) { return 2 * lane + kParity; }
};

template <class T>
void deinterleave_as(const void* x, void* out, std::int64_t pairs) {
  constexpr std::int64_t kCount = kVectorBytes / sizeof(T);
  const auto* const from = static_cast<const T*>(x);
  auto* const to = static_cast<T*>(out);
  std::int64_t i = 0;
  for (; i + kCount <= pairs; i += kCount) {
    const auto a = load<Words>(from + 2 * i), b = load<Words>(from + 2 * i + kCount);
    store(to + i, shuffle<T, AlternateRule<0>>(a, b));
    store(to + pairs + i, shuffle<T, AlternateRule<1>>(a, b));
  }
  for (; i < pairs; ++i) {
    store(to + i, load<T>(from + 2 * i));
    store(to + pairs + i, load<T>(from + 2 * i + 1));
  }
}

void deinterleave(DType dtype, const void* x, void* out, std::int64_t pairs) {
  (dtype == kFloat32 ? deinterleave_as<std::uint32_t> : deinterleave_as<std::uint16_t>)(x, out,
                                                                                        pairs);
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
  table.element = {activate, differentiate,  gate,         gate_backward, gate_clipped,
                   swish,    swish_backward, deinterleave, rotate,        mix};
}

}  // namespace foothill::FOOTHILL_TARGET
