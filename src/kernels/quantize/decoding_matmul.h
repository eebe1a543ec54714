#pragma once

#include "foothill/matmul.h"
#include "kernels/quantize/codes.h"
#include "kernels/quantize/grid.h"

namespace foothill {

/// The matrix `codes * scale`, or its transpose.
struct ScaledCodes {
  Codes codes;
  Grid scale = {};  ///< Optional. It covers the codes as they are stored.
  bool transposed = false;

  std::int64_t rows() const { return transposed ? codes.columns : codes.rows; }
  std::int64_t columns() const { return transposed ? codes.rows : codes.columns; }
};

/// `out = epilogue(left @ right)`, summed in float32. The operands are dequantised to `working`, a
/// float type, a panel at a time. bfloat16 holds every small float exactly, also when scaled by a
/// power of two, and E2M1 scaled by E4M3.
void decoding_matmul(const ScaledCodes& left, const ScaledCodes& right, DType working,
                     const MutableMatrix& out, const Epilogue& epilogue, const Context& context);

/// The same for a left operand of floats, to whose type the right one is dequantised.
void decoding_matmul(const Matrix& left, const ScaledCodes& right, const MutableMatrix& out,
                     const Epilogue& epilogue, const Context& context);

}  // namespace foothill
