// Convolutions of tensors of one float type. Sums are float32, and are rounded once.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/convolution/shape.h"

namespace foothill {

void convolve(const Convolution& shape, const void* input, const void* weight, const Vector& bias,
              void* output, const Context& context);

/// The transpose of convolve(), and so the gradient of its input.
void convolve_transposed(const Convolution& shape, const void* output, const void* weight,
                         const Vector& bias, void* input, const Context& context);

/// The gradient of the weight, where `output` is the output's.
void convolution_weight_gradient(const Convolution& shape, const void* input, const void* output,
                                 void* weight, const Context& context);

/// The gradient of a bias. `planes` has a row for each channel of each image.
void sum_channels(const Matrix& planes, std::int64_t channels, void* sums, const Context& context);

}  // namespace foothill
