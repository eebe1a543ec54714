// Packs scales and offsets into the 64-bit words that the chip's matmul takes.

#include "support/quant_param.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::trans_quant_param_ops {
namespace {

Results trans_quant_param(const Call& call) {
  const bool rounds = call.given("round_mode") && call.mode("round_mode", {0, 1}) == 1;
  const Tensor scale = nonempty(call, "scale", {at::kFloat}, 1, 2);
  const Tensor offset = nonempty(call, "offset", {at::kFloat}, 1, 2);
  const c10::SymInt n = scale.sym_size(-1);
  const bool broadcasts = offset.defined() && offset.dim() == 1 && scale.dim() == 1 && n == 1;
  if (offset.defined() && !broadcasts) {
    call.check_shape("scale, beside an offset,", scale, {{1, n}, {n}});
    call.check_shape("offset", offset, scale.dim() == 2 ? Shapes{{1, n}} : Shapes{{n}, {1}});
  }
  const Tensor out = call.empty((broadcasts ? offset : scale).sym_sizes(), at::kLong);
  if (!call.has_values()) return {out};

  const std::vector<float> scales = floats_of(scale);
  const std::vector<float> offsets = offset.defined() ? floats_of(offset) : std::vector{0.0F};
  auto* words = output_data<std::int64_t>(out);
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    const float value = scales[scales.size() == 1 ? 0 : i];
    words[i] = pack_quant_param(rounds ? rounded_scale(value) : value,
                                offsets[offsets.size() == 1 ? 0 : i]);
  }
  return {out};
}

const Operators kOperators{
    {.schema =
         "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
     .run = trans_quant_param,
     .notes = "Bits 13 to 31 of a word hold the top 19 bits of `scale`. Bits 37 to 45 hold "
              "`offset`, rounded and clamped to [-256, 255], and bit 46 is set. That "
              "`round_mode=1` rounds ties to even is inferred."},
};

}  // namespace
}  // namespace foothill::npu::trans_quant_param_ops
