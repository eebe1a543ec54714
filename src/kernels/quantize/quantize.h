// Quantising and dequantising matrices. Callers have checked that the shapes agree.

#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "kernels/quantize/codes.h"
#include "kernels/quantize/grid.h"

namespace foothill {

/// About what quantising or dequantising an element costs.
inline constexpr double kQuantizeCycles = 1;

/// What is quantised: `values * smoothing`, in float32.
struct Source {
  Matrix values;  ///< With unit column stride.
  Grid smoothing = {};
};

/// `x / scale + offset`, or `x * scale + offset`. Both are optional.
struct Quantization {
  Grid scale = {};
  Grid offset = {};
  bool divide = false;
  Rounding rounding = Rounding::kNearestEven;
};

void quantize(const Source& source, const Quantization& how, const MutableCodes& out,
              const Context& context);

/// `(code + offset) * scale`. Both are optional.
struct Dequantization {
  Grid scale = {};
  Grid offset = {};
  /// Where the codes start in the matrix that the grids cover.
  std::int64_t first_row = 0;
  std::int64_t first_column = 0;
};

/// `out` has unit column stride.
void dequantize(const Codes& codes, const Dequantization& how, const MutableMatrix& out,
                const Context& context);

/// The most extreme of `so_far` and all elements.
float measure(const Source& source, Extreme extreme, float so_far, const Context& context);

/// Where a measurement starts.
float least_extreme(Extreme extreme);

/// Neighbouring blocks that have been measured.
struct MeasuredBlocks {
  std::int64_t row;           ///< In blocks.
  std::int64_t first_column;  ///< In blocks.
  /// The largest magnitudes, or if asymmetric the highest values. To be replaced by the scales.
  std::span<float> highest;
  /// If asymmetric, the lowest values. To be replaced by the offsets.
  std::span<float> lowest;
};

struct BlockQuantization {
  BlockShape block;  ///< For four-bit codes, its width is 1, even, or the matrix's.
  /// Chooses the scales and records them. Several threads call it at once.
  std::function<void(const MeasuredBlocks&)> choose;
  bool divide = true;
  bool asymmetric = false;
  Rounding rounding = Rounding::kNearestEven;
};

/// Measures each block and quantises it while it is still in the cache.
void quantize_blocks(const Source& source, const BlockQuantization& how, const MutableCodes& out,
                     const Context& context);

}  // namespace foothill
