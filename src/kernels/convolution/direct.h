#pragma once

#include "kernels/convolution/pass.h"

namespace foothill::convolution {

/// Multiplies every weight by every pixel that it meets. It serves any shape.
void convolve_directly(const Pass& pass, const Operands& operands);

/// The gradient of the weights of a pass that is not transposed, given that of its target.
void fit_directly(const Pass& pass, const Elements& target, void* weights);

}  // namespace foothill::convolution
