#include "kernels/attention/isa/online_softmax.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

void softmax_backward(const ScoreStrip& strip, const RowTotals* totals, float* gradients) {
  const float scale = strip.scale;
  const std::int64_t keys = strip.keys;
  for (std::int64_t row = 0; row < strip.rows; ++row) {
    const auto [row_max, inverse_sum, delta] = totals[row];
    float* scores = strip.scores + row * strip.stride;
    float* gradient = gradients + row * strip.stride;
    const float* keep = strip.keep != nullptr ? strip.keep + row * strip.stride : nullptr;
    for (std::int64_t key = 0; key < keys; key += kLanes) {
      // Not fused: the maximum was rounded after its scale, so the largest score must be too.
      const Floats weight =
          exp2((load<Floats>(scores + key) * scale - row_max) * kLog2E) * inverse_sum;
      const Floats factor = keep != nullptr ? load<Floats>(keep + key) : splat(1.0F);
      store(scores + key, weight * factor);
      store(gradient + key,
            weight * multiply_add(load<Floats>(gradient + key), factor, splat(-delta)));
    }
  }
}

void hide(float* scores, const std::uint8_t* mask, bool mask_shows, std::int64_t length) {
  const Ints hidden_if_zero = splat(mask_shows ? -1 : 0);
  for_each_vector(length, [&](std::int64_t i, auto count) {
    const Ints zero = load_floats<DType::kInt8>(mask, i, count) == 0.0F;
    const Floats score = load_floats<DType::kFloat32>(scores, i, count);
    store_floats<DType::kFloat32>(scores, i, count,
                                  zero == hidden_if_zero ? splat(kMinusInfinity) : score);
  });
}

}  // namespace

void install_softmax(KernelTable& table) {
  AttentionTable& attention = table.attention;
  attention.direct_softmax = attention.float16_softmax = attention.bfloat16_softmax =
      attention.float32_softmax = online_softmax<FloatWords>;
  attention.softmax_backward = softmax_backward;
  attention.hide = hide;
}

}  // namespace foothill::FOOTHILL_TARGET
