// Activations of dense arrays of one float type, computed in float32.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/rowwise/element_steps.h"

namespace foothill {

/// `out` is like `x`, and may be `x`.
void activate(ActivationKind kind, const Matrix& x, void* out, const Context& context);

/// The gradient of a GELU. `dy` and `dx` are like `x`.
void activate_backward(ActivationKind kind, const Matrix& x, const void* dy, void* dx,
                       const Context& context);

/// SiLU of the first half of each row, times the second half. `out` is half as wide as `x`.
void swiglu(const Matrix& x, void* out, const Context& context);

/// `dy` is half as wide as `x`, and `dx` is like `x`.
void swiglu_backward(const Matrix& x, const void* dy, void* dx, const Context& context);

}  // namespace foothill
