#pragma once

#include "kernels/simd/vector.h"

namespace foothill::FOOTHILL_TARGET {

/// The polynomial with these coefficients, the constant first.
template <int kCount>
FOOTHILL_INLINE Floats polynomial(const float (&coefficients)[kCount], Floats x) {
  Floats sum = splat(coefficients[kCount - 1]);
  FOOTHILL_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

/// 2^x for x below 128, with a relative error of 2e-7. Below -100 it is exactly 0: weights that
/// small add nothing to a softmax, and their subnormal products would be very slow.
FOOTHILL_INLINE Floats exp2(Floats x) {
  // A minimax fit from -1/2 to 1/2.
  static constexpr float kFraction[] = {1.0F,          0.693147004F,   0.240222424F,
                                        0.0555073358F, 0.00967151299F, 0.00132647273F};
  constexpr float kMinExponent = -100;
#if FOOTHILL_VECTOR_BYTES == 64
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kMinExponent), _CMP_NLT_UQ),
                                polynomial(kFraction, fraction), x - fraction);
#else
  // Adding this rounds x, and leaves the biased exponent of its whole part in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  const Floats shifted = x + kShift;
  const auto whole = as<Floats>(as<Words>(shifted) << 23);
  const Floats power = polynomial(kFraction, x - (shifted - kShift)) * whole;
  return x < kMinExponent ? Floats{} : power;
#endif
}

inline constexpr float kLog2E = 1.44269504F;

/// GELU is x * Phi(x). The tail Phi(-t) falls by nine decades from t = 0 to 6, but its 16th root is
/// smooth enough for one polynomial, so a tail that is right in relative terms needs no exp, no
/// division and no table lookup. These are weighted minimax fits of that root.
using GeluTail = float[9];

/// Relative error 2.1e-6.
inline constexpr GeluTail kErfTail = {0.957603335F,     -0.0477549285F,  -0.0178511944F,
                                      -0.00126755051F,  0.000590615266F, -2.4620233e-06F,
                                      -9.56174972e-06F, 1.00124112e-06F, -3.67409285e-08F};
/// Relative error 2.0e-5.
inline constexpr GeluTail kTanhTail = {0.957604408F,     -0.0477895252F,  -0.0176694505F,
                                       -0.00157526892F,  0.000906996313F, -8.97238206e-05F,
                                       -3.58510624e-05F, 1.13844862e-05F, -8.92553089e-07F};

/// As in PyTorch, infinity gives infinity and minus infinity gives NaN. Each step waits for the
/// last, so several vectors are taken through them together.
template <int kCount>
FOOTHILL_INLINE void gelu(Floats (&x)[kCount], const GeluTail& root) {
  constexpr int kDegree = std::extent_v<GeluTail> - 1;
  Floats t[kCount];
  Floats tail[kCount];
  FOOTHILL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    t[i] = abs(x[i]);
    tail[i] = splat(root[kDegree]);
  }
  FOOTHILL_UNROLL
  for (int power = kDegree - 1; power >= 0; --power) {
    const Floats coefficient = splat(root[power]);
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      tail[i] = multiply_add(tail[i], t[i], coefficient);
      pin(tail[i]);
    }
  }
  FOOTHILL_UNROLL
  for (int i = 0; i < kCount; ++i) tail[i] = t[i] < 6.0F ? tail[i] : Floats{};
  FOOTHILL_UNROLL
  for (int squaring = 0; squaring < 4; ++squaring) {
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      tail[i] *= tail[i];
      pin(tail[i]);
    }
  }
  FOOTHILL_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] *= x[i] > 0.0F ? 1.0F - tail[i] : tail[i];
}

}  // namespace foothill::FOOTHILL_TARGET
