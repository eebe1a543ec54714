#pragma once

#include <functional>

#include "foothill/context.h"
#include "kernels/gemm/microkernel.h"

namespace foothill {

/// A checked product that is not empty.
struct Product {
  Matrix left;
  Matrix right;              ///< Only its type and shape count if it is packed.
  Panels packed_right = {};  ///< Of a PackedMatrix, or none.
  /// If set, gives each block of the right operand in the left's type, using the room in `spare`.
  std::function<Matrix(std::int64_t row, std::int64_t column, const MutableMatrix& spare)>
      decode_right = nullptr;
  Output output;           ///< All but row_excess.
  Matrix next_right = {};  ///< Of the product that this thread takes next, if it is known.
};

/// The one loop nest: cuts a product into blocks that fit the caches, packs them, and shares them
/// among threads. The depth is cut by the shape alone, so threads never change a sum.
void run_product(const GemmFamily& family, const Product& product, const Context& context);

}  // namespace foothill
