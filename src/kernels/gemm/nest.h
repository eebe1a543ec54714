#pragma once

#include "foothill/context.h"
#include "kernels/gemm/product.h"

namespace foothill {

/// The one loop nest: cuts a product into blocks that fit the caches, packs them, and shares them
/// among threads. The depth is cut by the shape alone, so threads never change a sum.
void run_product(const GemmFamily& family, const Product& product, const Context& context);

}  // namespace foothill
