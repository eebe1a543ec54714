// The direct method multiplies every weight by every pixel that it meets. It serves any shape.

#pragma once

#include <array>

#include "kernels/convolution/pass.h"

namespace foothill::convolution {

/// With more target channels in a group than this, packing pays.
inline constexpr std::int64_t kMaxStencilRows = 12;

/// Computes the target's pixels of one phase of each of the first two axes: see window.h.
void multiply_boxes(const Pass& pass, const Operands& operands, std::array<std::int64_t, 2> phases);

/// The same for few target channels in a group, as in a depthwise convolution.
void apply_stencils(const Pass& pass, const Operands& operands, std::array<std::int64_t, 2> phases);

/// The gradient of the weights of a pass that is not transposed, given that of its target.
void fit_directly(const Pass& pass, const Elements& target, void* weights);

}  // namespace foothill::convolution
