// The vectorised steps of reductions, and of norms that take out a mean. All compute in float32.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

/// An extreme is NaN if any element is.
enum class Fold : std::uint8_t { kSum, kSumOfSquares, kProduct, kMaximum, kMinimum };

/// Neighbouring elements that share a mean. The three arrays are of one type.
struct CenteredRun {
  DType dtype;
  const void* x;
  const void* dy;
  void* out;
  std::int64_t count;
  float mean;
  const float* gamma;  ///< One for each element, or null for ones.
};

/// With g = dy * gamma, the sums of g and of g * (x - mean).
struct GradientSums {
  double plain = 0;
  double centered = 0;
};

struct FoldTable {
  /// The terms of a sum are the differences from `center`, or their squares.
  double (*row)(Fold fold, DType dtype, const void* x, std::int64_t count, float center);
  /// Writes a value for each column.
  void (*columns)(Fold fold, const Matrix& x, float* out);
  /// The first element that equals `value`, or is NaN. There must be one.
  std::int64_t (*find)(DType dtype, const void* x, std::int64_t count, float value);

  /// `(x - mean) * scale`, and then `* gamma + beta` or, without a gamma, `+ *beta`.
  void (*normalize)(const CenteredRun& run, float scale, const float* beta);
  GradientSums (*gradient_sums)(const CenteredRun& run);
  /// `a * g + b * (x - mean) + c`.
  void (*input_gradient)(const CenteredRun& run, float a, float b, float c);
  /// Adds `dy * (x - mean) * rstd` to `dgamma`, and `dy` to `dbeta`.
  void (*add_gradients)(const CenteredRun& run, float rstd, float* dgamma, float* dbeta);
};

}  // namespace foothill
