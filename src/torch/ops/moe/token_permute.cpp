// Sends tokens to their experts, and brings the results back.

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>
#include <vector>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/moe/expert_rows.h"
#include "torch/ops/quant/quantized_tensor.h"

// The dispatcher passes a SymInt by value.
// NOLINTBEGIN(performance-unnecessary-value-param)
namespace foothill::npu::moe_permute {
namespace {

using OptionalTensor = std::optional<Tensor>;

void check_unpadded(const Call& check, bool padded_mode) {
  check.implemented(!padded_mode, "padded_mode");
}

void check_tokens(const Call& check, const char* argument, const Tensor& tokens) {
  check.check_needed(argument, tokens);
  check.check_tensor(argument, tokens, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_rank(argument, tokens, 2, 2);
}

void check_sorted_indices(const Call& check, const Tensor& sorted_indices, const Tensor& probs) {
  check.check_needed("sorted_indices", sorted_indices);
  check.check_tensor("sorted_indices", sorted_indices, {at::kInt});
  check.check_rank("sorted_indices", sorted_indices, 1, 1);
  if (!probs.defined()) return;
  check_tokens(check, "probs", probs);
  check.check_shape("sorted_indices", sorted_indices, {{probs.sym_numel()}});
}

/// For each of a token's `top_k` choices, a term from its permuted row to the token. A row from
/// `permuted_rows` on was dropped by num_out_tokens, and has no term.
RowTerms terms_to_tokens(const Call& check, const Tensor& sorted_indices,
                         std::int64_t permuted_rows, std::int64_t top_k, const Tensor& probs = {}) {
  const Integers rows = integers_of(sorted_indices);
  check.check_range("sorted_indices", rows, 0, std::max(permuted_rows, sorted_indices.numel()) - 1);
  const std::vector<float> weights = floats_of(probs);
  RowTerms terms;
  terms.reserve(rows.size());
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] >= permuted_rows) continue;
    terms.push_back({i / top_k, rows[i], probs.defined() ? weights[i] : 1});
  }
  return terms;
}

std::tuple<Tensor, Tensor> token_permute(const Tensor& tokens, const Tensor& indices,
                                         std::optional<c10::SymInt> num_out_tokens,
                                         bool padded_mode) {
  const Call check("npu_moe_token_permute", "tokens", tokens);
  check_unpadded(check, padded_mode);
  check.check_tensor("tokens", tokens, {at::kHalf, at::kBFloat16, at::kFloat, at::kChar});
  check.check_rank("tokens", tokens, 2, 2);
  check.check_needed("indices", indices);
  check.check_tensor("indices", indices, {at::kInt, at::kLong});
  check.check_shape("indices", indices,
                    {{tokens.sym_size(0)}, {tokens.sym_size(0), top_k_of(indices)}});
  const c10::SymInt all = indices.sym_numel();
  const c10::SymInt wanted = std::move(num_out_tokens).value_or(0);
  const c10::SymInt kept = wanted > 0 ? wanted.min(all) : (all + wanted).max(0);
  Tensor permuted = new_output({kept, tokens.sym_size(1)}, tokens.scalar_type(), tokens);
  Tensor sorted_indices = new_output({all}, at::kInt, tokens);
  if (tokens.is_meta()) return {permuted, sorted_indices};

  const Integers order = sorted_order(integers_of(indices));
  const std::int64_t top_k = top_k_of(indices).expect_int();
  auto* rows = output_data<std::int32_t>(sorted_indices);
  RowTerms terms;
  for (std::int64_t row = 0; row < std::ssize(order); ++row) {
    rows[order[row]] = static_cast<std::int32_t>(row);
    if (row < permuted.size(0)) terms.push_back({row, order[row] / top_k});
  }
  mix_rows_into(tokens, terms, permuted);
  return {permuted, sorted_indices};
}

Tensor token_permute_grad_v2(const Tensor& grad, const Tensor& sorted_indices, c10::SymInt tokens,
                             c10::ScalarType tokens_dtype, c10::SymInt top_k, bool padded_mode) {
  const Call check("npu_moe_token_permute_grad_v2", "grad_permuted_tokens", grad);
  check_unpadded(check, padded_mode);
  check_tokens(check, "grad_permuted_tokens", grad);
  check.check_tensor("grad_permuted_tokens, like the tokens,", grad, {tokens_dtype});
  check_sorted_indices(check, sorted_indices, {});
  check.require(tokens >= 0 && top_k >= 0, "tokens_size_0 and num_topK must not be ",
                "negative, but got ", tokens, " and ", top_k);
  check.check_shape("sorted_indices", sorted_indices, {{tokens * top_k}});
  Tensor out = new_output({std::move(tokens), grad.sym_size(1)}, tokens_dtype, grad);
  if (grad.is_meta()) return out;
  mix_rows_into(grad, terms_to_tokens(check, sorted_indices, grad.size(0), top_k.expect_int()),
                out);
  return out;
}

Tensor token_unpermute(const Tensor& permuted, const Tensor& sorted_indices,
                       const OptionalTensor& maybe_probs, bool padded_mode,
                       c10::OptionalIntArrayRef restore_shape) {
  const Call check("npu_moe_token_unpermute", "permuted_tokens", permuted);
  const Tensor& probs = or_undefined(maybe_probs);
  check_unpadded(check, padded_mode);
  check_tokens(check, "permuted_tokens", permuted);
  check_sorted_indices(check, sorted_indices, probs);
  const c10::SymInt tokens = (probs.defined() ? probs : sorted_indices).sym_size(0);
  Tensor out = new_output({tokens, permuted.sym_size(1)}, permuted.scalar_type(), permuted);
  if (permuted.is_meta()) return out;
  if (restore_shape && !restore_shape->empty() &&
      std::accumulate(restore_shape->begin(), restore_shape->end(), 1.0, std::multiplies<>()) !=
          static_cast<double>(out.numel())) {
    report_ignored(check.op(), "restore_shape", "without padded_mode");
  }
  RowTerms terms =
      terms_to_tokens(check, sorted_indices, permuted.size(0), top_k_of(probs).expect_int(), probs);
  // vllm-ascend gives other ranks' experts a weight of 0, and a row that nothing may have written.
  std::erase_if(terms, [](const RowTerm& term) { return term.weight == 0; });
  mix_rows_into(permuted, terms, out);
  return out;
}

/// The dot product of each token's gradient with each of its permuted rows.
void write_probs_gradient(const Tensor& grad, const Tensor& sorted_indices, const Tensor& permuted,
                          const Tensor& out) {
  if (permuted.size(0) == 0) {
    out.zero_();
    return;
  }
  const Tensor wide = grad.to(at::kFloat);
  const Tensor rows = sorted_indices.reshape(out.sizes());
  for (std::int64_t choice = 0; choice < out.size(1); ++choice) {
    const Tensor row = rows.select(1, choice);
    const Tensor chosen = permuted.index_select(0, row.clamp_max(permuted.size(0) - 1));
    out.select(1, choice).copy_(wide.mul(chosen).sum(1).masked_fill_(row.ge(permuted.size(0)), 0));
  }
}

std::tuple<Tensor, Tensor> token_unpermute_grad_v2(const Tensor& grad, const Tensor& sorted_indices,
                                                   c10::SymInt permuted_rows, c10::ScalarType dtype,
                                                   const OptionalTensor& maybe_probs,
                                                   bool padded_mode,
                                                   c10::OptionalIntArrayRef /*restore_shape*/,
                                                   const OptionalTensor& maybe_permuted) {
  const Call check("npu_moe_token_unpermute_grad_v2", "grad_unpermuted_tokens", grad);
  const Tensor& probs = or_undefined(maybe_probs);
  const Tensor& permuted = or_undefined(maybe_permuted);
  check_unpadded(check, padded_mode);
  check_tokens(check, "grad_unpermuted_tokens", grad);
  check_sorted_indices(check, sorted_indices, probs);
  check.check_tensor("grad_unpermuted_tokens, like permuted_tokens,", grad, {dtype});
  check.check_shape("grad_unpermuted_tokens", grad,
                    {{(probs.defined() ? probs : sorted_indices).sym_size(0), grad.sym_size(1)}});
  check.require(permuted.defined() || !probs.defined(),
                "probs needs permuted_tokens, but got None");
  check.check_tensor("permuted_tokens", permuted, {dtype});
  check.check_shape("permuted_tokens", permuted, {{permuted_rows, grad.sym_size(1)}});
  Tensor dpermuted = new_output({std::move(permuted_rows), grad.sym_size(1)}, dtype, grad);
  Tensor dprobs = probs.defined() ? new_output(probs.sym_sizes(), probs.scalar_type(), grad)
                                  : new_output({}, dtype, grad);
  if (grad.is_meta()) return {dpermuted, dprobs};

  const at::AutoDispatchBelowADInplaceOrView below;
  RowTerms terms = terms_to_tokens(check, sorted_indices, dpermuted.size(0),
                                   top_k_of(probs).expect_int(), probs);
  for (RowTerm& term : terms) std::swap(term.to, term.from);
  mix_rows_into(grad, terms, dpermuted);
  if (probs.defined()) {
    write_probs_gradient(grad, sorted_indices, permuted, dprobs);
  } else {
    mark_unwritten(dprobs);
  }
  return {dpermuted, dprobs};
}

const auto& permute_grad_operator() {
  static const auto op =
      typed_operator<decltype(token_permute_grad_v2)>("npu::npu_moe_token_permute_grad_v2");
  return op;
}

const auto& unpermute_grad_operator() {
  static const auto op =
      typed_operator<decltype(token_unpermute_grad_v2)>("npu::npu_moe_token_unpermute_grad_v2");
  return op;
}

Tensor token_permute_grad(const Tensor& tokens, const Tensor& grad, const Tensor& indices,
                          const Tensor& sorted_indices, bool padded_mode) {
  check_tokens(Call("npu_moe_token_permute_grad", "tokens", tokens), "tokens", tokens);
  return permute_grad_operator().call(grad, sorted_indices, tokens.sym_size(0),
                                      tokens.scalar_type(), top_k_of(indices), padded_mode);
}

std::tuple<Tensor, Tensor> token_unpermute_grad(const Tensor& permuted, const Tensor& grad,
                                                const Tensor& sorted_indices,
                                                const OptionalTensor& probs, bool padded_mode,
                                                c10::OptionalIntArrayRef restore_shape) {
  const Call check("npu_moe_token_unpermute_grad", "permuted_tokens", permuted);
  check_tokens(check, "permuted_tokens", permuted);
  return unpermute_grad_operator().call(grad, sorted_indices, permuted.sym_size(0),
                                        permuted.scalar_type(), probs, padded_mode, restore_shape,
                                        permuted);
}

std::tuple<Tensor, Tensor> permute_with_gradient(const Tensor& tokens, const Tensor& indices,
                                                 std::optional<c10::SymInt> num_out_tokens,
                                                 bool padded_mode) {
  static const auto op = typed_operator<decltype(token_permute)>("npu::npu_moe_token_permute");
  auto [out, sorted_indices] =
      call_below_autograd(op, tokens, indices, num_out_tokens, padded_mode);
  if (wants_gradient("npu_moe_token_permute", tokens)) {
    const auto backward = [rows = tokens.sym_size(0), top_k = top_k_of(indices)](
                              const Tensor& dy, const Tensors& saved) {
      return Tensors{
          permute_grad_operator().call(dy, saved[0], rows, dy.scalar_type(), top_k, false)};
    };
    attach_gradient("npu_moe_token_permute", out, {tokens}, {sorted_indices}, backward);
  }
  return {out, sorted_indices};
}

Tensor unpermute_with_gradient(const Tensor& permuted, const Tensor& sorted_indices,
                               const OptionalTensor& maybe_probs, bool padded_mode,
                               c10::OptionalIntArrayRef restore_shape) {
  constexpr const char* kOp = "npu_moe_token_unpermute";
  static const auto op = typed_operator<decltype(token_unpermute)>("npu::npu_moe_token_unpermute");
  Tensor out =
      call_below_autograd(op, permuted, sorted_indices, maybe_probs, padded_mode, restore_shape);
  const Tensor& probs = or_undefined(maybe_probs);
  if (!wants_gradient(kOp, permuted) && !wants_gradient(kOp, probs)) return out;
  const auto backward = [rows = permuted.sym_size(0)](const Tensor& dy, const Tensors& saved) {
    const bool weighted = saved[1].defined();
    const auto [dpermuted, dprobs] = unpermute_grad_operator().call(
        dy, saved[0], rows, dy.scalar_type(), weighted ? saved[1] : OptionalTensor(), false,
        std::nullopt, weighted ? saved[2] : OptionalTensor());
    return Tensors{dpermuted, weighted ? dprobs : Tensor()};
  };
  attach_gradient(kOp, out, {permuted, probs},
                  {sorted_indices, probs, probs.defined() ? permuted : Tensor()}, backward);
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_moe_token_permute", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_permute_grad", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_permute_grad_v2", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute_grad", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute_grad_v2", .lacks = "padded_mode"},
};

}  // namespace

// Counts of tokens are SymInt where upstream has int, so that one graph serves every batch.
TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_moe_token_permute(Tensor tokens, Tensor indices, SymInt? num_out_tokens=None, "
      "bool padded_mode=False) -> (Tensor, Tensor)",
      on_any_device(TORCH_FN(token_permute)));
  m.impl("npu_moe_token_permute", c10::DispatchKey::Autograd, TORCH_FN(permute_with_gradient));
  m.def(
      "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, "
      "SymInt tokens_size_0, ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) -> "
      "Tensor",
      on_any_device(TORCH_FN(token_permute_grad_v2)));
  m.def(
      "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, "
      "Tensor sorted_indices, bool padded_mode=False) -> Tensor",
      TORCH_FN(token_permute_grad));
  m.def(
      "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
      "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
      on_any_device(TORCH_FN(token_unpermute)));
  m.impl("npu_moe_token_unpermute", c10::DispatchKey::Autograd, TORCH_FN(unpermute_with_gradient));
  m.def(
      "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
      "SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, "
      "bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None) -> "
      "(Tensor, Tensor)",
      on_any_device(TORCH_FN(token_unpermute_grad_v2)));
  m.def(
      "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
      "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
      "int[]? restore_shape=None) -> (Tensor, Tensor)",
      TORCH_FN(token_unpermute_grad));
}

}  // namespace foothill::npu::moe_permute
// NOLINTEND(performance-unnecessary-value-param)
