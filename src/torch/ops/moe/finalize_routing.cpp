// The other ways to put tokens in the order of their experts, and back.

#include <algorithm>

#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/moe/expert_rows.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::moe_regrouping {
namespace {

Results init_routing(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2);
  const Tensor expert_idx = call.tensor("expert_idx", {at::kInt}, 2);
  const c10::SymInt k = expert_idx.sym_size(1);
  call.shaped("expert_idx", {}, {{x.sym_size(0), k}});
  call.shaped("row_idx", {at::kInt}, {expert_idx.sym_sizes()});
  const c10::SymInt rows = x.sym_size(0).min(call.integer("active_num", 0)) * k;
  const Tensor expanded_row_idx = call.zeros({expert_idx.sym_numel()}, at::kInt);
  const Tensor expanded_expert_idx = call.empty({expert_idx.sym_numel()}, at::kInt);
  RowTerms terms;
  if (call.has_values()) {
    Integers experts = call.integers("expert_idx", 0);
    const Integers sources = call.integers("row_idx", 0, expert_idx.numel() - 1);
    const Integers order = sorted_order(experts);
    Integers targets(order.size());
    for (std::int64_t row = 0; row < std::ssize(order); ++row) {
      targets[sources[order[row]]] = row;
      if (rows > row) terms.push_back({row, sources[order[row]] % x.size(0)});
    }
    std::ranges::sort(experts);
    write_integers(targets, expanded_row_idx);
    write_integers(experts, expanded_expert_idx);
  }
  return {mixed(x, terms, rows), expanded_row_idx, expanded_expert_idx};
}

Results init_routing_quant(const Call& call) {
  const bool padded = call.mode("drop_pad_mode", {0, 1}) == 1;
  const std::int64_t counting = call.mode("expert_tokens_num_mode", {0, 1, 2});
  const std::int64_t quant_mode = call.mode("quant_mode", {0, 1});
  const Results routed =
      invoke("npu_moe_init_routing_v2", {call.tensor("x", kFloats), call.tensor("expert_idx")},
             {{"scale", call.tensor("scale")},
              {"offset", call.tensor("offset")},
              {"active_num", std::max<std::int64_t>(call.integer("active_num"), 0)},
              {"expert_capacity", call["expert_capacity"]},
              {"expert_num", call["expert_num"]},
              {"drop_pad_mode", call["drop_pad_mode"]},
              {"expert_tokens_num_type", counting == 1 && !padded ? 0 : 1},
              {"expert_tokens_num_flag", true},
              {"quant_mode", quant_mode}});
  const Tensor counts = routed[2].toTensor().to(at::kInt);
  return {routed[0], routed[1], !padded && counting != 0 ? counts : Tensor(),
          padded && call.flag("expert_tokens_before_capacity_flag") ? counts : Tensor(),
          quant_mode == 1 ? routed[3].toTensor() : Tensor()};
}

Results compute_expert_tokens(const Call& call) {
  constexpr const char* kSorted = "sorted_expert_for_source_row";
  call.tensor(kSorted, {at::kInt}, 1);
  const std::int64_t count = call.integer("num_expert", 1, 2048);
  const Tensor out = call.empty({count}, at::kInt);
  if (!call.has_values()) return {out};
  // Gating gives a finished token the number of experts as its expert.
  const Integers experts = call.integers(kSorted, 0, count);
  call.require(std::ranges::is_sorted(experts), kSorted, " must not decrease");
  Integers ends(count);
  for (std::int64_t i = 0; i < count; ++i) {
    ends[i] = std::ranges::upper_bound(experts, i) - experts.begin();
  }
  write_integers(ends, out);
  return {out};
}

Tensor checked_arrivals(const Call& call) {
  Tensor tokens = call.tensor("tokens", {}, 2);
  if (call.given("tokens_dtype")) {
    checked_code(call, "tokens_dtype", call.integer("tokens_dtype"),
                 {Code::kHiFloat8, Code::kE2M1, Code::kE1M2});
    return call.tensor("tokens", {at::kByte, at::kChar, at::kFloat4_e2m1fn_x2}).view(at::kByte);
  }
  if (c10::isFloat8Type(tokens.scalar_type())) {
    call.require_chip(Chips::kOnly950, dtype_name(tokens.scalar_type()));
    return tokens;
  }
  return call.tensor("tokens", {at::kHalf, at::kBFloat16, at::kChar});
}

Results re_routing(const Call& call) {
  constexpr const char* kCounts = "expert_token_num_per_rank";
  const Tensor tokens = checked_arrivals(call);
  const c10::SymInt rows = tokens.sym_size(0);
  const Tensor counts = call.tensor(kCounts, kIndices, 2);
  call.check_not_empty(kCounts, counts);
  const Tensor scales =
      call.tensor("per_token_scales", {at::kFloat, at::kByte, at::kFloat8_e8m0fnu});
  call.tensor("per_token_scales", {}, 1, 3);
  call.require(!scales.defined() || scales.sym_size(0) == rows, "per_token_scales ",
               "must have a row for each of the ", rows, " tokens, but got shape ",
               scales.sym_sizes());
  call.mode("expert_token_num_type", {1});
  const bool scatters = call.mode("idx_type", {0, 1}) == 1;
  if (scatters) call.require_chip(Chips::kOnly950, "idx_type 1");
  const Tensor index = call.empty({rows}, at::kInt);
  RowTerms terms;
  if (call.has_values()) {
    const Integers sizes = call.integers(kCounts, 0, tokens.size(0));
    const std::int64_t total = starts_of(sizes).back();
    call.require(rows == total, kCounts, " must add up to the ", rows, " tokens, but got ", total);
    terms = transposing_terms(sizes, counts.size(0));
    Integers positions(total);
    for (const RowTerm& term : terms) {
      positions[scatters ? term.from : term.to] = scatters ? term.to : term.from;
    }
    write_integers(positions, index);
  }
  return {mixed(tokens, terms, rows),
          scales.defined() ? mixed(scales, terms, rows)
                           : mark_unwritten(call.empty({rows}, at::kFloat)),
          index, counts.sum(0, /*keepdim=*/false, counts.scalar_type())};
}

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
  if (!skip1.defined() && !bias.defined()) return {mixed(rows, terms, tokens)};
  const Tensor sums = mixed(rows.to(at::kFloat), terms, tokens);
  if (bias.defined()) sums.add_(mixed(bias.to(at::kFloat), bias_terms, tokens));
  for (const Tensor& skip : {skip1, skip2}) {
    if (skip.defined()) sums.add_(skip);
  }
  return {sums.to(dtype)};
}

const Operators kRegrouping{
    {.schema = "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, "
               "int active_num) -> (Tensor, Tensor, Tensor)",
     .run = init_routing,
     .tuned = true},
    {.schema = "npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
               "Tensor? offset=None, int active_num=1024, int expert_capacity=0, "
               "int expert_num=256, int drop_pad_mode=0, int expert_tokens_num_mode=0, "
               "bool expert_tokens_before_capacity_flag=False, int quant_mode=1) -> (Tensor, "
               "Tensor, Tensor, Tensor, Tensor)",
     .run = init_routing_quant,
     .tuned = true},
    {.schema = "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, "
               "int num_expert) -> Tensor",
     .run = compute_expert_tokens},
    {.schema = "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, "
               "Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0, "
               "int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = re_routing,
     .tuned = true},
    {.schema = "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, "
               "Tensor? skip2, Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, "
               "Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
     .run = finalize_routing,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::moe_regrouping
