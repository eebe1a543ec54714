// Products with quantised operands, which are never dequantised whole.

#pragma once

#include "foothill/matmul.h"
#include "kernels/quantize/codes.h"
#include "kernels/quantize/grid.h"
#include "kernels/quantize/scaled_weights.h"

namespace foothill {

/// The matrix `codes * scale`, or its transpose.
struct ScaledCodes {
  Codes codes;
  Grid scale = {};  ///< Optional. It covers the codes as they are stored.
  bool transposed = false;

  std::int64_t rows() const { return transposed ? codes.columns : codes.rows; }
  std::int64_t columns() const { return transposed ? codes.rows : codes.columns; }
  /// The same, as a right operand.
  ScaledWeights weights() const;
};

/// matmul() for a left operand of floats. The caller has checked the arguments.
void matmul_scaled(const Matrix& left, const ScaledWeights& right, const MutableMatrix& out,
                   const Epilogue& epilogue, const Context& context);

/// `out = epilogue(left @ right)`, summed in float32. `working` is a float type that holds both
/// operands. bfloat16 holds every small float exactly, also when scaled by a power of two, and E2M1
/// scaled by E4M3.
void decoding_matmul(const ScaledCodes& left, ScaledWeights right, DType working,
                     const MutableMatrix& out, const Epilogue& epilogue, const Context& context);

}  // namespace foothill
