// RMSNorm along the rows of a matrix. Callers have checked that the shapes agree, and every matrix
// is dense and row-major.

#pragma once

#include <cstdint>
#include <functional>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/rowwise/norm_steps.h"

namespace foothill {

/// `s * rstd * gamma`, where `s = x + residual` and `rstd = 1 / sqrt(mean(s^2) + epsilon)`.
struct RmsNorm {
  Matrix x;
  FloatRow gamma;  ///< Of the type of `x`, or float32.
  double epsilon = 0;
  const void* residual = nullptr;  ///< Like `x`. Optional.
  void* sum = nullptr;             ///< Receives `s`, in the type of `x`, if there is a residual.
  float* rstd = nullptr;           ///< Receives a value for each row. Optional.
};

/// Normalises `s` as `sum` holds it, into `out`, which is like `x`.
void rms_norm(const RmsNorm& norm, void* out, const Context& context);

/// What `rms_norm_bands` does besides.
struct NormBands {
  const float* beta = nullptr;  ///< Is added to each row of the result. Optional.
  bool round_sum = false;       ///< Whether `s` is rounded to the type of `x` first.
  /// Takes rows of the result, as float32. Several threads call it at once.
  std::function<void(std::int64_t first_row, const Matrix& band)> consume;
};

/// Hands over the unrounded result a few rows at a time, while they are in the cache. It needs a
/// residual.
void rms_norm_bands(const RmsNorm& norm, const NormBands& how, const Context& context);

struct RmsNormGradient {
  Matrix x;
  const void* dy = nullptr;  ///< Like `x`.
  const float* gamma = nullptr;
  const float* rstd = nullptr;
  void* dx = nullptr;  ///< Like `x`.
  float* dgamma = nullptr;
};

void rms_norm_backward(const RmsNormGradient& gradient, const Context& context);

}  // namespace foothill
