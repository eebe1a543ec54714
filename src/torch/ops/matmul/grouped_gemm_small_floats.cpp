// A grouped GEMM of small floats. Each group is a call of npu_quant_matmul, or for a 16-bit x of
// npu_weight_quant_batchmatmul.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"

namespace foothill::npu {
namespace grouped_gemm_small_floats {
namespace {

void check_arguments(const Call& call, const GroupedGemm& gemm, c10::ScalarType dtype) {
  call.require<c10::NotImplementedError>(
      gemm.cuts_x() && gemm.joins_outputs && !gemm.along_k && !gemm.activation &&
          gemm.offset.empty(),
      "small floats are implemented only for one x whose rows group_list cuts, ",
      "with one output, no act_type and no offset");
  call.check_rank("x", gemm.x[0], 2, 2);
  call.check_not_empty("x", gemm.x[0]);
  call.check_rank(gemm.names.weight, gemm.weight[0], 2, 3);
  const c10::SymInt experts = gemm.experts();
  const bool indexed = gemm.list_type == GroupListType::kIndexedSizes;
  call.require(experts > 0 && (indexed || *gemm.list_length == experts),
               "group_list must have an entry for each of the ", experts, " weights, but has ",
               *gemm.list_length);
  for (const Tensors& list :
       {gemm.weight, gemm.bias, gemm.scale, gemm.antiquant_scale, gemm.antiquant_offset}) {
    const bool fits = gemm.stacked()
                          ? list.size() == 1 && list[0].dim() > 0 && list[0].sym_size(0) == experts
                          : list.size() == gemm.weight.size();
    call.require(list.empty() || fits,
                 "weights, biases and scales must each have an entry for each of the ", experts,
                 " experts");
  }
  call.require(
      gemm.scale.empty() != gemm.antiquant_scale.empty() && gemm.per_token_scale.size() <= 1,
      "small floats need either ", gemm.names.scale, " or antiquant_scale, and at most one ",
      gemm.names.per_token_scale);
  call.require(gemm.x[0].element_size() == 2 ? gemm.scale.empty() && gemm.per_token_scale.empty() &&
                                                   dtype == gemm.x[0].scalar_type()
                                             : gemm.antiquant_offset.empty(),
               "a 16-bit x gives its own dtype and takes only antiquant scales and ",
               "offsets, and no other x takes antiquant_offset");
}

/// The scales of x belong to its rows, or else one to each group.
Tensor row_scales(const GroupedGemm& gemm, ExpertGroup group) {
  if (gemm.per_token_scale.empty()) return {};
  const Tensor& scales = gemm.per_token_scale[0];
  const c10::SymInt length = scales.dim() > 0 ? scales.sym_size(0) : 0;
  if (length == gemm.x[0].sym_size(0)) return scales.narrow(0, group.first, group.count);
  gemm.call.require(length == gemm.experts() && scales.sym_numel() == length,
                    gemm.names.per_token_scale,
                    " must have an entry for each row of x or for each group, but got shape ",
                    scales.sym_sizes());
  return scales.flatten().narrow(0, group.expert, 1);
}

Results product_of(const Call& call, const GroupedGemm& gemm, ExpertGroup group,
                   c10::ScalarType dtype) {
  const auto part = [&](const Tensors& list) {
    if (list.empty()) return Tensor();
    return gemm.stacked() ? list[0].select(0, group.expert) : list[group.expert];
  };
  const Tensor x = gemm.x[0].narrow(0, group.first, group.count);
  const Tensor weight = part(gemm.weight), bias = part(gemm.bias);
  Tensor scale = part(gemm.scale.empty() ? gemm.antiquant_scale : gemm.scale);
  const c10::IValue weight_dtype = value_or_none(call, gemm.names.weight_dtype);
  if (x.element_size() == 2) {
    const c10::SymInt blocks = scale.dim() == 2 ? scale.sym_size(0).max(1) : 1;
    const c10::SymInt block = blocks == 1 ? 0 : x.sym_size(1) / blocks;
    return invoke("npu_weight_quant_batchmatmul", {x, weight, scale, part(gemm.antiquant_offset)},
                  {{"bias", bias},
                   {"antiquant_group_size", block.guard_int(__FILE__, __LINE__)},
                   {"weight_dtype", weight_dtype}});
  }
  Tensor row_scale = row_scales(gemm, group);
  const c10::IValue row_scale_dtype = value_or_none(call, gemm.names.per_token_scale_dtype);
  c10::IValue scale_dtype = value_or_none(call, gemm.names.scale_dtype);
  if (!gemm.antiquant_scale.empty() && !row_scale_dtype.isNone()) {
    // Float8 by float4 names its MX scales so, and may give them without their pairs.
    scale_dtype = row_scale_dtype;
    if (scale.dim() == 2) scale = scale.unflatten(0, {-1, 2}).mT();
    if (row_scale.defined() && row_scale.dim() == 2) row_scale = row_scale.unflatten(1, {-1, 2});
  }
  return invoke("npu_quant_matmul", {x, weight, scale.dim() == 0 ? scale.view(1) : scale},
                {{"pertoken_scale", row_scale},
                 {"bias", bias.defined() ? bias.to(at::kFloat) : bias},
                 {"output_dtype", dtype},
                 {"x1_dtype", value_or_none(call, "x_dtype")},
                 {"x2_dtype", weight_dtype},
                 {"pertoken_scale_dtype", row_scale_dtype},
                 {"scale_dtype", scale_dtype}});
}

}  // namespace
}  // namespace grouped_gemm_small_floats

bool GroupedGemm::has_small_floats() const {
  const auto is_small = [](const Tensor& t) {
    return t.element_size() == 1 && (t.is_floating_point() || t.dtype() == at::kByte);
  };
  return is_small(x[0]) || is_small(weight[0]);
}

Tensor GroupedGemm::multiply_small_floats(c10::ScalarType dtype) const {
  using namespace grouped_gemm_small_floats;
  check_arguments(call, *this, dtype);
  const auto unwritten = [&](const Tensor& rows) {
    return mark_unwritten(call.empty({x[0].sym_size(0), rows.sym_size(1)}, dtype));
  };
  Tensor out;
  for (const ExpertGroup& group : call.has_values() ? groups() : std::vector<ExpertGroup>()) {
    if (group.count == 0) continue;
    const Tensor rows = product_of(call, *this, group, dtype)[0].toTensor();
    if (!out.defined()) out = unwritten(rows);
    const Tensor target = out.narrow(0, group.first, group.count);
    call.check_shape("each group's product", rows, {target.sym_sizes()});
    target.copy_(rows);
  }
  // Where no group is known to have rows, one row checks the arguments and gives the width.
  return out.defined() ? out : unwritten(product_of(call, *this, {0, 0, 1}, dtype)[0].toTensor());
}

}  // namespace foothill::npu
