#pragma once

#include <functional>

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

}  // namespace foothill
