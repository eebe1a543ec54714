// Sorts the tokens that came from other ranks by expert instead of by rank.

#include "torch/ops/core/operator.h"
#include "torch/ops/moe/expert_rows.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::re_routing_ops {
namespace {

Tensor checked_tokens(const Call& call) {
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
  const Tensor tokens = checked_tokens(call);
  const c10::SymInt rows = tokens.sym_size(0);
  const Tensor counts = call.tensor(kCounts, kIndices, 2);
  call.check_not_empty(kCounts, counts);
  const Tensor scales =
      call.tensor("per_token_scales", {at::kFloat, at::kByte, at::kFloat8_e8m0fnu}, 1, 3);
  if (scales.defined() && scales.sym_size(0) != rows) {
    call.fail("per_token_scales must have a row for each of the ", rows, " tokens, but got shape ",
              scales.sym_sizes());
  }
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
  return {mix_rows(call, tokens, terms, rows),
          scales.defined() ? mix_rows(call, scales, terms, rows)
                           : mark_unwritten(call.empty({rows}, at::kFloat)),
          index, counts.sum(0, /*keepdim=*/false, counts.scalar_type())};
}

const Operators kOperators{
    {.schema = "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, "
               "Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0, "
               "int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = re_routing,
     .tuned = true,
     .notes = "A count may be 0. Without `per_token_scales`, the second result is unwritten."},
};

}  // namespace
}  // namespace foothill::npu::re_routing_ops
