// The vectorised steps of softmax and its relatives. Each works on one row, and computes in
// float32. An output may be an input of its own type.

#pragma once

#include <cstdint>

#include "kernels/rowwise/norm_steps.h"

namespace foothill {

/// `(x - shift) * scale + offset`. The defaults keep the sign of a zero.
struct Rescaling {
  float shift = 0;
  float scale = 1;
  float offset = -0.0F;
};

/// `x * scale`, or `fill` where the byte of `mask` is not 0.
struct Masking {
  const void* mask;
  float scale;
  float fill;
};

struct SoftmaxTable {
  /// Passes over NaN.
  float (*highest)(FloatRow x, std::int64_t count);
  /// The sum of `exp(x - shift)`, whose terms go to `out` unless that is null. Meanwhile `next`, a
  /// row as long, is fetched into the cache.
  double (*exponentiate)(FloatRow x, float shift, std::int64_t count, float* out, const void* next);
  void (*sigmoid)(FloatRow x, std::int64_t count, float* out);
  void (*rescale)(FloatRow x, Rescaling how, std::int64_t count, DType to, void* out);
  void (*mask)(FloatRow x, Masking how, std::int64_t count, DType to, void* out);
  /// `y` has the type of `x`, or is float32.
  double (*dot)(FloatRow x, FloatRow y, std::int64_t count);
  /// `(dy - dot) * y`.
  void (*differentiate)(FloatRow dy, const float* y, float dot, std::int64_t count, float* out);
};

}  // namespace foothill
