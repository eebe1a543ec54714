// Activations of dense arrays of one float type, computed in float32.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/rowwise/element_steps.h"

namespace foothill {

/// `out` is like `x`, and may be `x`.
void activate(ActivationKind kind, const Matrix& x, void* out, const Context& context);

/// The gradient of a GELU. `dy` and `dx` are like `x`.
void activate_backward(ActivationKind kind, const Matrix& x, const void* dy, void* dx,
                       const Context& context);

/// A gated linear unit: the activation of one half of each row, times the other half.
struct Glu {
  ActivationKind kind = ActivationKind::kSilu;  ///< Or the erf or the tanh GELU.
  bool gate_first = true;
};

/// `out` is half as wide as `x`. So is `activated`, which receives the first factor unless null.
void gate_rows(Glu glu, const Matrix& x, void* out, void* activated, const Context& context);

inline void swiglu(const Matrix& x, void* out, const Context& context) {
  gate_rows({}, x, out, nullptr, context);
}

/// `dy` is half as wide as `x`, and `dx` is like `x`. A null `activated` is computed again.
void gate_rows_backward(Glu glu, const Matrix& x, const void* activated, const void* dy, void* dx,
                        const Context& context);

/// SwiGLU in float32, between steps that work on a row while it is in the cache. Several threads
/// call those at once.
struct SwigluPipeline {
  bool gate_first = true;
  bool interleaved = false;  ///< The halves are a row's even elements and its odd ones.
  std::optional<Clipping> clipping = {};
  /// May change a row of the input. Optional.
  std::function<void(std::int64_t row, float* x)> prepare = {};
  std::function<void(std::int64_t row, const float* y)> consume = {};
};

/// `x` may also be int32.
void run_swiglu(const SwigluPipeline& pipeline, const Matrix& x, const Context& context);

}  // namespace foothill
