// The vector work of attention, between its products.

#pragma once

#include <cstdint>

#include "kernels/gemm/microkernel.h"

namespace foothill {

struct Dropout;

/// Rows of scores are padded to a multiple of this, with minus infinity.
inline constexpr std::int64_t kKeyPadding = 32;

/// A few rows of scores.
struct ScoreStrip {
  float* scores = nullptr;
  std::int64_t stride = 0;
  std::int64_t rows = 0;
  std::int64_t keys = 0;        ///< With the padding.
  float scale = 1;              ///< Positive, and still to be applied.
  const float* keep = nullptr;  ///< Dropout's factors, with the same stride.
};

/// What the online softmax has so far for the rows of a strip.
struct RunningSoftmax {
  float* max;  ///< Without the strip's scale.
  float* sum;
  float* out;  ///< Weighted values, not yet divided by the sum.
  std::int64_t out_stride;
};

/// What the backward pass knows of one row.
struct RowTotals {
  float max;
  float inverse_sum;
  float delta;  ///< The dot product of the output and its gradient.
};

struct AttentionTable {
  /// Takes a strip into the running softmax, and packs its weights as a left operand.
  using Softmax = void (*)(const ScoreStrip& strip, const RunningSoftmax& running, Panels weights,
                           std::int64_t panel_rows);
  /// For the direct and the tiled microkernel of each type.
  Softmax direct_softmax;
  Softmax float16_softmax;
  Softmax bfloat16_softmax;
  Softmax float32_softmax;

  /// In place of the direct microkernel, for a cache whose rows are a multiple of `lanes` wide.
  /// `left` is packed by that kernel. The first overwrites `sums`, and the second adds to them.
  using CacheProduct = void (*)(Panels left, const Matrix& cache, const Sums& sums);
  CacheProduct score_keys;
  CacheProduct add_values;
  std::int64_t lanes;

  /// Turns scores into weights after dropout, and `gradients` of those into gradients of scores.
  void (*softmax_backward)(const ScoreStrip& strip, const RowTotals* totals, float* gradients);

  /// `sums = sums * factor + in * in_factor`.
  void (*add_scaled)(float* sums, float factor, const void* in, DType dtype, float in_factor,
                     std::int64_t count);
  /// `out = in * factor`.
  void (*store_scaled)(const float* in, float factor, void* out, DType dtype, std::int64_t count);
  /// `out = (in + offset) * scale`, where each is an array, one value, or null.
  void (*dequantize)(const void* in, DType dtype, const float* offset, const float* scale,
                     bool per_element, float* out, std::int64_t count);
  float (*dot)(const void* a, DType a_type, const void* b, DType b_type, std::int64_t count);
  /// Both sizes are multiples of 16.
  void (*transpose)(const float* in, std::int64_t in_stride, std::int64_t rows,
                    std::int64_t columns, float* out, std::int64_t out_stride);
  /// Makes the scores that a mask hides minus infinity.
  void (*hide)(float* scores, const std::uint8_t* mask, bool mask_shows, std::int64_t count);
  /// 0 or 1 / keep for bits `first` to `first + count`.
  void (*keep_factors)(const Dropout& dropout, std::int64_t first, std::int64_t count, float* out);
};

}  // namespace foothill
