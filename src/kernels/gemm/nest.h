#pragma once

#include "foothill/context.h"
#include "kernels/gemm/microkernel.h"

namespace foothill {

/// A checked product that is not empty.
struct Product {
  Matrix left;
  Matrix right;         ///< Only its type and shape count if there is a packed copy.
  Panels packed_right;  ///< Of a PackedMatrix, or none.
  Output output;        ///< All but row_excess.
};

/// The one loop nest: cuts a product into blocks that fit the caches, packs them, and shares them
/// among threads. The depth is cut by the shape alone, so threads never change a sum.
void run_product(const GemmFamily& family, const Product& product, const Context& context);

}  // namespace foothill
