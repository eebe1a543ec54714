// Quantisers with a step of their own: scales by group, a rotation, or two levels of scales.

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::fused_quant {
namespace {

using enum Code;

/// A float32 copy of `x` in which each group of rows is multiplied by its own scales.
Tensor scaled_groups(const Tensor& x, const std::vector<Band>& groups, const Tensor& scale) {
  Tensor y = x.to(at::kFloat, false, /*copy=*/true);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) rows_in(y, groups[i]).mul_(scale[i]);
  return y;
}

Results group_quant(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2);
  const Tensor ends = call.tensor("group_index", kIndices, 1);
  call.check_not_empty("group_index", ends);
  const Tensor scale = call.shaped("scale", kFloats, {{ends.sym_size(0), x.sym_size(1)}});
  const Tensor offset = call.shaped("offset", {scale.scalar_type()}, {{1}});
  const bool qint8 =
      call.given("dst_dtype") && call.integer("dst_dtype") == static_cast<std::int64_t>(at::kQInt8);
  const Code code = qint8 ? kInt8 : code_argument(call, "dst_dtype", {kInt8, kInt4});
  const Tensor y = scaled_groups(
      x, row_groups(call, "group_index", Grouping::kEnds, x.sym_size(0), /*all_rows=*/true), scale);
  if (offset.defined()) y.add_(offset);
  return {encoded(call, y, code)};
}

Results quant_max(const Call& call) {
  const Code code = code_argument(call, "dst_dtype", {kE4M3, kE5M2, kHiFloat8});
  check_round_mode(call, call["round_mode"].toStringView(), code);
  const Tensor x = call.tensor("x", kFloats);
  call.tensor("x", {}, 1, 8);
  const Tensor ends = call.tensor("group_list", {at::kLong}, 1);
  const c10::SymInt count = ends.defined() ? ends.sym_size(0) : 1;
  call.require(count >= 1 && count <= 384, "group_list must have from 1 to 384 elements, but got ",
               count);
  const Tensor scale = call.shaped("scale", {at::kFloat}, {{count}});
  const std::vector<Band> groups =
      row_groups(call, "group_list", Grouping::kEnds, x.sym_size(0), /*all_rows=*/true);
  const Tensor amax = call.zeros({count}, x.scalar_type());
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    if (const Tensor part = rows_in(x, groups[i]); part.numel() > 0)
      amax[i].copy_(part.abs().amax());
  }
  return {encoded(call, scaled_groups(x, groups, scale), code), amax};
}

Results kronecker_quant(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 3);
  call.check_not_empty("x", x);
  const Tensor left =
      call.shaped("kronecker_p1", {x.scalar_type()}, {{x.sym_size(1), x.sym_size(1)}});
  const Tensor right =
      call.shaped("kronecker_p2", {x.scalar_type()}, {{x.sym_size(2), x.sym_size(2)}});
  const double clip = call.given("clip_ratio") ? call.real("clip_ratio") : 1;
  call.require(clip > 0 && clip <= 1, "clip_ratio must be above 0 and at most 1, but got ", clip);
  call.implemented(!call.given("dst_type_max") || call.real("dst_type_max") == 0, "dst_type_max");
  // An int32 holds eight int4 codes.
  const bool float4 = code_argument(call, "dst_dtype", {kInt32, kInt4, kE2M1}) == kE2M1;
  call.require(x.sym_size(2) % (float4 ? 2 : 8) == 0, "the last dimension of x must be ",
               "a multiple of ", float4 ? 2 : 8, ", but got shape ", x.sym_sizes());

  const Tensor y = left.matmul(x.matmul(right)).flatten(1);
  if (float4) {
    call.require<c10::NotImplementedError>(clip == 1, "clip_ratio is not implemented for float4");
    return invoke("npu_dynamic_mx_quant", {y});
  }
  const auto [codes, scale] =
      encoded_by_row(call, y, kInt4, static_cast<float>(traits(kInt4).largest * clip));
  return {codes.unflatten_symint(1, {x.sym_size(1), x.sym_size(2) / 8}), scale};
}

/// The elements that share a float32 scale of the first level.
constexpr std::int64_t kOuterBlock = 512;

c10::SymInt outer_blocks(const c10::SymInt& length) {
  return (length + (kOuterBlock - 1)) / kOuterBlock;
}

/// Repeats the scales of the first level over rows of this length.
Tensor for_each_element(const Tensor& scales, const c10::SymInt& length) {
  return scales.repeat_interleave(kOuterBlock, -1).narrow_symint(-1, 0, length);
}

Results dynamic_dual_level_mx_quant(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  const Tensor input = call.tensor("input", kHalves);
  call.tensor("input", {}, 1, 7);
  call.check_not_empty("input", input);
  call.word("round_mode", {"rint", "round", "floor"});
  const c10::SymInt length = input.sym_size(-1);
  call.require(length % 2 == 0, "the last dimension of input must be even, but got shape ",
               input.sym_sizes());
  c10::SymDimVector shape(input.sym_sizes());
  shape.back() = outer_blocks(length) * kOuterBlock;
  const Tensor sizes = call.zeros(shape, at::kFloat);
  sizes.narrow_symint(-1, 0, length).copy_(input.abs());
  const Tensor outer = sizes.unflatten(-1, {-1, kOuterBlock}).amax(-1).div_(traits(kE2M1).largest);
  const Tensor scaled = input.div(for_each_element(outer.masked_fill(outer.eq(0), 1), length));
  const Results inner = invoke("npu_dynamic_mx_quant", {scaled.to(input.scalar_type())},
                               {{"round_mode", call["round_mode"]}});
  return {inner[0], outer, inner[1]};
}

/// The float32 rows of an operand, whose scales of the first level are `outer`.
Tensor dual_level_values(const Call& call, const Tensor& codes, const Tensor& outer,
                         const char* inner_name) {
  constexpr std::int64_t kFloat4 = 296;
  const c10::SymInt depth = codes.sym_size(1) * 2;
  const Tensor inner = call.shaped(inner_name, {at::kByte, at::kFloat8_e8m0fnu},
                                   {mx_scale_shape({codes.sym_size(0), depth}, 1)});
  const Results values = invoke("npu_anti_mx_quant", {codes.view(at::kByte), inner},
                                {{"dst_type", at::kFloat}, {"src_type", kFloat4}});
  return values[0].toTensor().mul_(for_each_element(outer, depth));
}

Results dual_level_quant_matmul(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  const Tensor x1 = call.tensor("x1", {at::kByte, at::kChar, at::kFloat4_e2m1fn_x2}, 2);
  const Tensor x2 = call.tensor("x2", {at::kByte, at::kChar, at::kFloat4_e2m1fn_x2}, 2);
  const c10::SymInt n = x2.sym_size(0);
  call.shaped("x2", {}, {{n, x1.sym_size(1)}});
  check_nz(call, "x2");
  const c10::SymInt blocks = outer_blocks(x1.sym_size(1) * 2);
  const Tensor left = call.shaped("x1_level0_scale", {at::kFloat}, {{x1.sym_size(0), blocks}});
  const Tensor right = call.shaped("x2_level0_scale", {at::kFloat}, {{blocks, n}});
  const Tensor bias = call.shaped("bias", {at::kFloat}, {{n}});
  const c10::ScalarType dtype =
      checked_dtype(call, "output_dtype", call.integer("output_dtype"), kHalves);
  const Tensor y = dual_level_values(call, x1, left, "x1_level1_scale")
                       .mm(dual_level_values(call, x2, right.t(), "x2_level1_scale").t());
  if (bias.defined()) y.add_(bias);
  return {y.to(dtype)};
}

const Operators kOperators{
    {.schema = "npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? "
               "offset=None, ScalarType? dst_dtype=None) -> Tensor",
     .run = group_quant},
    {.schema = "npu_quant_max(Tensor x, Tensor scale, *, str round_mode='rint', int dst_dtype=291, "
               "Tensor? group_list=None) -> (Tensor, Tensor)",
     .run = quant_max,
     .limits = "round_mode 'hybrid'"},
    {.schema = "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? "
               "clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, "
               "Tensor quant_scale)",
     .run = kronecker_quant,
     .limits = "dst_type_max other than 0; clip_ratio with float4"},
    {.schema = "npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None, str "
               "round_mode='rint') -> (Tensor, Tensor, Tensor)",
     .run = dynamic_dual_level_mx_quant,
     .lacks = "smooth_scale"},
    {.schema = "npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, Tensor "
               "x2_level0_scale, Tensor x1_level1_scale, Tensor x2_level1_scale, *, Tensor? "
               "bias=None, int output_dtype=15) -> Tensor",
     .run = dual_level_quant_matmul},
};

}  // namespace
}  // namespace foothill::npu::fused_quant
