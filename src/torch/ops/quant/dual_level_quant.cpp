// MXFP4 with two levels of scales, and the product of two such tensors.

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"
#include "torch/torch_version.h"

namespace foothill::npu::dual_level_ops {
namespace {

/// The elements that share a float32 scale of level 0. Level 1 is MX's.
constexpr std::int64_t kLevel0Block = 512;

/// Repeats the scales of level 0 over rows of this length.
Tensor per_element(const Tensor& scales, const c10::SymInt& length) {
  return scales.repeat_interleave(kLevel0Block, -1).narrow_symint(-1, 0, length);
}

Results dynamic_dual_level_mx_quant(const Call& call) {
  const Tensor input = nonempty(call, "input", kHalves, 1, kMaxRank - 1);
  const std::string_view round_mode = call.word("round_mode", {"rint", "round", "floor"});
  const c10::SymInt length = input.sym_size(-1);
  call.require(length % 2 == 0, "the last dimension of input must be even, but got shape ",
               input.sym_sizes());
  const c10::SymInt width = count_blocks(length, kLevel0Block) * kLevel0Block;
  const Tensor padded = call.zeros(replace_last(input, 1, {width}), at::kFloat);
  padded.narrow_symint(-1, 0, length).copy_(input.abs());
  const Tensor level0 =
      padded.unflatten(-1, {-1, kLevel0Block}).amax(-1).div_(traits(Code::kE2M1).largest);
  const Tensor scaled = input.div(per_element(level0.masked_fill(level0.eq(0), 1), length));
  const Results mx = invoke("npu_dynamic_mx_quant", {scaled.to(input.scalar_type())},
                            {{"round_mode", round_mode}});
  return {mx[0], level0, mx[1]};
}

/// The float32 rows of an operand.
Tensor dequantized(const Call& call, const Tensor& codes, const Tensor& level0,
                   const char* level1_name) {
  const c10::SymInt depth = codes.sym_size(1) * 2;
  const Tensor level1 = call.shaped(level1_name, {at::kByte, at::kFloat8_e8m0fnu},
                                    {mx_scale_shape({codes.sym_size(0), depth}, 1)});
  const Results values = invoke("npu_anti_mx_quant", {codes.view(at::kByte), level1},
                                {{"dst_type", at::kFloat}, {"src_type", kFloat4x2}});
  return values[0].toTensor().mul_(per_element(level0, depth));
}

Results dual_level_quant_matmul(const Call& call) {
  const Tensor x1 = call.tensor("x1", {at::kByte, at::kChar, kFloat4x2}, 2);
  const Tensor x2 = call.tensor("x2", {at::kByte, at::kChar, kFloat4x2}, 2);
  const c10::SymInt n = x2.sym_size(0);
  call.check_shape("x2", x2, {{n, x1.sym_size(1)}});
  check_nz(call, "x2");
  const c10::SymInt blocks = count_blocks(x1.sym_size(1) * 2, kLevel0Block);
  const Tensor left = call.shaped("x1_level0_scale", {at::kFloat}, {{x1.sym_size(0), blocks}});
  const Tensor right = call.shaped("x2_level0_scale", {at::kFloat}, {{blocks, n}});
  const Tensor bias = call.shaped("bias", {at::kFloat}, {{n}});
  const auto dtype = checked_dtype(call, "output_dtype", call.integer("output_dtype"), kHalves);
  const Tensor y = dequantized(call, x1, left, "x1_level1_scale")
                       .mm(dequantized(call, x2, right.t(), "x2_level1_scale").t());
  if (bias.defined()) y.add_(bias);
  return {y.to(dtype)};
}

const Operators kOperators{
    {.schema = "npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None, "
               "str round_mode='rint') -> (Tensor, Tensor, Tensor)",
     .run = dynamic_dual_level_mx_quant,
     .chips = Chips::kOnly950,
     .lacks = "smooth_scale",
     .notes = "It divides each 512 elements by a float32 scale, and quantises them to MX's E2M1."},
    {.schema = "npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, "
               "Tensor x2_level0_scale, Tensor x1_level1_scale, Tensor x2_level1_scale, *, "
               "Tensor? bias=None, int output_dtype=15) -> Tensor",
     .run = dual_level_quant_matmul,
     .chips = Chips::kOnly950,
     .notes = "It is `x1 @ x2.T` for results of `npu_dynamic_dual_level_mx_quant`, with `x2` cast "
              "to NZ and `x2_level0_scale` transposed."},
};

}  // namespace
}  // namespace foothill::npu::dual_level_ops
