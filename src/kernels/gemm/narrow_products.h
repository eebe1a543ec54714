// Float products whose shapes do not suit the loop nest, rewritten as products that do.

#pragma once

#include "foothill/context.h"
#include "kernels/gemm/product.h"

namespace foothill {

/// run_product(), for floats that are not packed. With very few columns it runs the transpose,
/// which has few rows. With a small output and a great depth, threads take slices of the depth.
void run_float_product(const GemmTable& table, const Product& product, const Context& context);

}  // namespace foothill
