#pragma once

#include "kernels/attention/row_kernels.h"
#include "kernels/gemm/isa/pack.h"
#include "kernels/simd/math.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr float kMinusInfinity = -__builtin_inff();

/// Ignores NaN, which reaches the result through its weight.
FOOTHILL_INLINE Floats lane_maxima(const float* scores, std::int64_t keys) {
  constexpr int kChains = kKeyPadding / kLanes;
  Floats row_max[kChains];
  FOOTHILL_UNROLL
  for (Floats& chain : row_max) chain = splat(kMinusInfinity);
  for (std::int64_t key = 0; key < keys; key += kKeyPadding) {
    FOOTHILL_UNROLL
    for (int i = 0; i < kChains; ++i)
      row_max[i] = max(load<Floats>(scores + key + i * kLanes), row_max[i]);
  }
  FOOTHILL_UNROLL
  for (int i = 1; i < kChains; ++i) row_max[0] = max(row_max[0], row_max[i]);
  return row_max[0];
}

/// Packs `exp(score - row_max)` for one row, and returns its sums by lane.
template <class Encoding, bool kDropout>
FOOTHILL_INLINE Floats write_weights(const ScoreStrip& strip, std::int64_t row, float row_max,
                                     std::byte* out, std::int64_t panel_rows) {
  constexpr int kVectors = kKeyPadding / kLanes;
  const float* scores = strip.scores + row * strip.stride;
  const float* keep = kDropout ? strip.keep + row * strip.stride : nullptr;
  const float exponent_scale = strip.scale * kLog2E;
  const std::int64_t keys = strip.keys;
  const std::int64_t step = left_word<Encoding>(panel_rows, kKeyPadding / Encoding::kDepth, 0);
  Floats sum{};
  for (std::int64_t key = 0; key < keys; key += kKeyPadding, out += step) {
    Floats weights[kVectors / Encoding::kDepth][Encoding::kDepth];
    Floats part{};
    FOOTHILL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Floats weight = exp2((load<Floats>(scores + key + i * kLanes) - row_max) * exponent_scale);
      part = i == 0 ? weight : part + weight;
      if constexpr (kDropout) weight *= load<Floats>(keep + key + i * kLanes);
      weights[i / Encoding::kDepth][i % Encoding::kDepth] = weight;
    }
    sum += part;
    FOOTHILL_UNROLL
    for (int i = 0; i < kVectors / Encoding::kDepth; ++i) {
      Words planes[Encoding::kPlanes];
      Encoding::template encode<Side::kLeft>(weights[i], planes);
      FOOTHILL_UNROLL
      for (int p = 0; p < Encoding::kPlanes; ++p) {
        store(out + left_word<Encoding>(panel_rows, i * kLanes, p), planes[p]);
      }
    }
  }
  return sum;
}

/// Takes kLanes rows at a time, so that their maxima, sums and corrections are vectors too.
template <class Encoding>
void online_softmax(const ScoreStrip& strip, const RunningSoftmax& running, Panels weights,
                    std::int64_t panel_rows) {
  std::byte* panel = weights.data;
  std::int64_t panel_row = 0;
  for_each_vector(strip.rows, [&](std::int64_t first, auto count) {
    Floats by_lane[kLanes] = {};
    for (int r = 0; r < count; ++r) {
      by_lane[r] = lane_maxima(strip.scores + (first + r) * strip.stride, strip.keys);
    }
    const Floats before = load_floats<DType::kFloat32>(running.max, first, count);
    const Floats after = max(before, reduce_each(by_lane, kMax));
    store_floats<DType::kFloat32>(running.max, first, count, after);
    // A row that has seen nothing yet must not subtract one infinity from another.
    const Floats row_max = after == kMinusInfinity ? Floats{} : after;
    const Floats correction = exp2((before - row_max) * (strip.scale * kLog2E));

    for (int r = 0; r < count; ++r) {
      std::byte* out = panel + panel_row * kLineBytes;
      by_lane[r] =
          strip.keep != nullptr
              ? write_weights<Encoding, true>(strip, first + r, row_max[r], out, panel_rows)
              : write_weights<Encoding, false>(strip, first + r, row_max[r], out, panel_rows);
      if (++panel_row == panel_rows) {
        panel += weights.stride;
        panel_row = 0;
      }
      if (correction[r] == 1 || before[r] == kMinusInfinity) continue;
      float* values = running.out + (first + r) * running.out_stride;
      for (std::int64_t i = 0; i < running.out_stride; i += kLanes) {
        store(values + i, load<Floats>(values + i) * correction[r]);
      }
    }
    const Floats sum = load_floats<DType::kFloat32>(running.sum, first, count);
    store_floats<DType::kFloat32>(running.sum, first, count,
                                  multiply_add(sum, correction, reduce_each(by_lane, kAdd)));
  });
}

}  // namespace foothill::FOOTHILL_TARGET
