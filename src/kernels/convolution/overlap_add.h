// A transposed convolution as one product, which gives each source pixel's window of the target,
// and the sum of those windows. The direct method would multiply many zeros if the filter is large
// beside the source, and would have few rows if the target has few channels.

#pragma once

#include "kernels/convolution/pass.h"

namespace foothill::convolution {

/// Whether that is faster than the direct method.
bool prefers_overlap_add(const Pass& pass);

void overlap_add(const Pass& pass, const Operands& operands);

}  // namespace foothill::convolution
