#pragma once

#include "kernels/gemm/microkernel.h"
#include "kernels/quantize/scaled_weights.h"

namespace foothill {

/// matmul_scaled() in float32 vectors, reading each weight where it lies, once for many rows. The
/// views are checked and not empty, and a group is the whole depth or a multiple of 32.
void multiply_streamed(const Matrix& left, const ScaledWeights& right, const Output& output,
                       const Context& context);

}  // namespace foothill
