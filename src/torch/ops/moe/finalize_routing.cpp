// Sums the rows that experts return into their tokens.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/mix_rows.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::finalize_routing_ops {
namespace {

Results finalize_routing(const Call& call) {
  constexpr const char* kIndex = "expanded_src_to_dst_row";
  constexpr const char* kExperts = "export_for_source_row";
  const std::int64_t mode = call.given("drop_pad_mode") ? call.integer("drop_pad_mode", 0, 3) : 0;
  const Tensor rows =
      call.tensor("expanded_permuted_rows", kFloats, mode % 2 == 1 ? 3 : 2).flatten(0, -2);
  const c10::ScalarType dtype = rows.scalar_type();
  const c10::SymInt choices = call.tensor(kIndex, {at::kInt}, 1).sym_size(0);
  const Tensor scales = call.tensor("scales", {dtype, at::kFloat}, 2);
  const std::int64_t given_k = call.given("k") ? call.integer("k", 1) : 1;
  const c10::SymInt k = scales.defined() ? scales.sym_size(1) : given_k;
  if (given_k != 1 && k != given_k) report_ignored(call, "k", "for the columns of scales");
  const c10::SymInt tokens = scales.defined() ? scales.sym_size(0) : choices / k;
  call.shaped(kIndex, {}, {{tokens * k}});
  const c10::SymInt width = rows.sym_size(1);
  const Tensor skip1 = call.shaped("skip1", {dtype}, {{tokens, width}});
  const Tensor skip2 = call.shaped("skip2", {dtype}, {{tokens, width}});
  const Tensor bias = call.tensor("bias", {dtype}, 2);
  call.shaped(kExperts, {at::kInt}, {{tokens, k}});
  if (skip2.defined()) call.needed("skip1");
  if (bias.defined()) {
    call.shaped("bias", {}, {{bias.sym_size(0), width}});
    call.needed(kExperts);
  }
  if (!call.has_values()) return {call.empty({tokens, width}, dtype)};

  const Integers sources = call.integers(kIndex, -1, rows.size(0) - 1);
  const Integers experts =
      bias.defined() ? call.integers(kExperts, 0, bias.size(0) - 1) : Integers();
  const std::vector<float> weights = floats_of(scales);
  const std::int64_t top_k = k.expect_int();
  const std::int64_t height = tokens.expect_int();
  RowTerms terms, bias_terms;
  for (std::int64_t i = 0; i < std::ssize(sources); ++i) {
    const std::int64_t token = i / top_k;
    const std::int64_t source = sources[mode >= 2 ? i : i % top_k * height + token];
    const float weight = scales.defined() ? weights[i] : 1;
    if (source >= 0) terms.push_back({token, source, weight});
    if (bias.defined()) bias_terms.push_back({token, experts[i], weight});
  }
  if (!skip1.defined() && !bias.defined()) return {mix_rows(call, rows, terms, tokens)};
  const Tensor sums = mix_rows(call, rows.to(at::kFloat), terms, tokens);
  if (bias.defined()) sums.add_(mix_rows(call, bias.to(at::kFloat), bias_terms, tokens));
  for (const Tensor& skip : {skip1, skip2}) {
    if (skip.defined()) sums.add_(skip);
  }
  return {sums.to(dtype)};
}

const Operators kOperators{
    {.schema = "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, "
               "Tensor? skip2, Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, "
               "Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
     .run = finalize_routing,
     .tuned = true,
     .notes =
         "An index of -1 counts as a row of zeros. `scales` may also be float32. If given, its "
         "number of columns replaces `k`, and a `k` that differs is a hazard."},
};

}  // namespace
}  // namespace foothill::npu::finalize_routing_ops
