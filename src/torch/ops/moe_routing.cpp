// Sends tokens to their experts, and brings the results back.

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <vector>

#include "torch/ops/catalogue.h"
#include "torch/ops/expert_rows.h"
#include "torch/ops/gradient.h"
#include "torch/ops/integers.h"
#include "torch/ops/kernel_call.h"
#include "torch/ops/quantized_tensor.h"

// The dispatcher passes a SymInt by value.
// NOLINTBEGIN(performance-unnecessary-value-param)
namespace foothill::npu::moe_routing {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

void check_unpadded(const Checks& check, bool padded_mode) {
  TORCH_CHECK_NOT_IMPLEMENTED(!padded_mode, check.op(), ": padded_mode is not implemented");
}

void check_tokens(const Checks& check, const char* argument, const Tensor& tokens) {
  TORCH_CHECK(tokens.defined(), check.op(), ": ", argument, " must be a tensor, but got None");
  check.tensor(argument, tokens, {at::kHalf, at::kBFloat16, at::kFloat});
  check.rank(argument, tokens, 2, 2);
}

void check_sorted_indices(const Checks& check, const Tensor& sorted_indices, const Tensor& probs) {
  TORCH_CHECK(sorted_indices.defined(), check.op(),
              ": sorted_indices must be a tensor, but got None");
  check.tensor("sorted_indices", sorted_indices, {at::kInt});
  check.rank("sorted_indices", sorted_indices, 1, 1);
  if (!probs.defined()) return;
  check_tokens(check, "probs", probs);
  check.shape("sorted_indices", sorted_indices, {{probs.sym_numel()}});
}

/// For each of a token's `top_k` choices, a term from its permuted row to the token. A row from
/// `permuted_rows` on was dropped by num_out_tokens, and has no term.
RowTerms terms_to_tokens(const Checks& check, const Tensor& sorted_indices,
                         std::int64_t permuted_rows, std::int64_t top_k, const Tensor& probs = {}) {
  const Integers rows = integers_of(sorted_indices);
  check_range(check.op(), "sorted_indices", rows, 0,
              std::max(permuted_rows, sorted_indices.numel()) - 1);
  const std::vector<float> weights = floats_of(probs);
  RowTerms terms;
  terms.reserve(rows.size());
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] >= permuted_rows) continue;
    terms.push_back({i / top_k, rows[i], probs.defined() ? weights[i] : 1});
  }
  return terms;
}

c10::SymInt top_k_of(const Tensor& choices) {
  return choices.defined() && choices.dim() == 2 ? choices.sym_size(1) : 1;
}

std::tuple<Tensor, Tensor> token_permute(const Tensor& tokens, const Tensor& indices,
                                         std::optional<c10::SymInt> num_out_tokens,
                                         bool padded_mode) {
  const Checks check("npu_moe_token_permute", "tokens", tokens);
  check_unpadded(check, padded_mode);
  check.tensor("tokens", tokens, {at::kHalf, at::kBFloat16, at::kFloat, at::kChar});
  check.rank("tokens", tokens, 2, 2);
  TORCH_CHECK(indices.defined(), check.op(), ": indices must be a tensor, but got None");
  check.tensor("indices", indices, {at::kInt, at::kLong});
  check.shape("indices", indices, {{tokens.sym_size(0)}, {tokens.sym_size(0), top_k_of(indices)}});
  const c10::SymInt all = indices.sym_numel();
  const c10::SymInt wanted = std::move(num_out_tokens).value_or(0);
  const c10::SymInt kept = wanted > 0 ? wanted.min(all) : (all + wanted).max(0);
  Tensor permuted = new_output({kept, tokens.sym_size(1)}, tokens.scalar_type(), tokens);
  Tensor sorted_indices = new_output({all}, at::kInt, tokens);
  if (tokens.is_meta()) return {permuted, sorted_indices};

  const Integers order = sorted_order(integers_of(indices));
  const std::int64_t top_k = top_k_of(indices).expect_int();
  auto* rows = sorted_indices.mutable_data_ptr<std::int32_t>();
  RowTerms terms;
  for (std::int64_t row = 0; row < std::ssize(order); ++row) {
    rows[order[row]] = static_cast<std::int32_t>(row);
    if (row < permuted.size(0)) terms.push_back({row, order[row] / top_k});
  }
  mix_into(tokens, terms, permuted);
  return {permuted, sorted_indices};
}

Tensor token_permute_grad_v2(const Tensor& grad, const Tensor& sorted_indices, c10::SymInt tokens,
                             c10::ScalarType tokens_dtype, c10::SymInt top_k, bool padded_mode) {
  const Checks check("npu_moe_token_permute_grad_v2", "grad_permuted_tokens", grad);
  check_unpadded(check, padded_mode);
  check_tokens(check, "grad_permuted_tokens", grad);
  check.tensor("grad_permuted_tokens, like the tokens,", grad, {tokens_dtype});
  check_sorted_indices(check, sorted_indices, {});
  TORCH_CHECK(tokens >= 0 && top_k >= 0, check.op(), ": tokens_size_0 and num_topK must not be ",
              "negative, but got ", tokens, " and ", top_k);
  check.shape("sorted_indices", sorted_indices, {{tokens * top_k}});
  Tensor out = new_output({std::move(tokens), grad.sym_size(1)}, tokens_dtype, grad);
  if (grad.is_meta()) return out;
  mix_into(grad, terms_to_tokens(check, sorted_indices, grad.size(0), top_k.expect_int()), out);
  return out;
}

Tensor token_unpermute(const Tensor& permuted, const Tensor& sorted_indices,
                       const OptionalTensor& maybe_probs, bool padded_mode,
                       c10::OptionalIntArrayRef /*restore_shape, which only padded_mode reads*/) {
  const Checks check("npu_moe_token_unpermute", "permuted_tokens", permuted);
  const Tensor& probs = or_undefined(maybe_probs);
  check_unpadded(check, padded_mode);
  check_tokens(check, "permuted_tokens", permuted);
  check_sorted_indices(check, sorted_indices, probs);
  const c10::SymInt tokens = (probs.defined() ? probs : sorted_indices).sym_size(0);
  Tensor out = new_output({tokens, permuted.sym_size(1)}, permuted.scalar_type(), permuted);
  if (permuted.is_meta()) return out;
  mix_into(
      permuted,
      terms_to_tokens(check, sorted_indices, permuted.size(0), top_k_of(probs).expect_int(), probs),
      out);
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
  const Checks check("npu_moe_token_unpermute_grad_v2", "grad_unpermuted_tokens", grad);
  const Tensor& probs = or_undefined(maybe_probs);
  const Tensor& permuted = or_undefined(maybe_permuted);
  check_unpadded(check, padded_mode);
  check_tokens(check, "grad_unpermuted_tokens", grad);
  check_sorted_indices(check, sorted_indices, probs);
  check.tensor("grad_unpermuted_tokens, like permuted_tokens,", grad, {dtype});
  check.shape("grad_unpermuted_tokens", grad,
              {{(probs.defined() ? probs : sorted_indices).sym_size(0), grad.sym_size(1)}});
  TORCH_CHECK(permuted.defined() || !probs.defined(), check.op(),
              ": probs needs permuted_tokens, but got None");
  check.tensor("permuted_tokens", permuted, {dtype});
  check.shape("permuted_tokens", permuted, {{permuted_rows, grad.sym_size(1)}});
  Tensor dpermuted = new_output({std::move(permuted_rows), grad.sym_size(1)}, dtype, grad);
  Tensor dprobs = probs.defined() ? new_output(probs.sym_sizes(), probs.scalar_type(), grad)
                                  : new_output({}, dtype, grad);
  if (grad.is_meta()) return {dpermuted, dprobs};

  const at::AutoDispatchBelowADInplaceOrView below;
  RowTerms terms = terms_to_tokens(check, sorted_indices, dpermuted.size(0),
                                   top_k_of(probs).expect_int(), probs);
  for (RowTerm& term : terms) std::swap(term.to, term.from);
  mix_into(grad, terms, dpermuted);
  if (probs.defined()) {
    write_probs_gradient(grad, sorted_indices, permuted, dprobs);
  } else {
    dprobs.zero_();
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
  check_tokens(Checks("npu_moe_token_permute_grad", "tokens", tokens), "tokens", tokens);
  return permute_grad_operator().call(grad, sorted_indices, tokens.sym_size(0),
                                      tokens.scalar_type(), top_k_of(indices), padded_mode);
}

std::tuple<Tensor, Tensor> token_unpermute_grad(const Tensor& permuted, const Tensor& grad,
                                                const Tensor& sorted_indices,
                                                const OptionalTensor& probs, bool padded_mode,
                                                c10::OptionalIntArrayRef restore_shape) {
  const Checks check("npu_moe_token_unpermute_grad", "permuted_tokens", permuted);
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
    attach_gradient("NpuMoeTokenPermuteBackward0", out, {tokens}, {sorted_indices}, backward);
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
  attach_gradient("NpuMoeTokenUnpermuteBackward0", out, {permuted, probs},
                  {sorted_indices, probs, probs.defined() ? permuted : Tensor()}, backward);
  return out;
}

constexpr const char* kInitRouting = "npu_moe_init_routing_v2";

enum class Counting : std::uint8_t { kEnds, kSizes, kIndexedSizes };
enum class QuantMode : std::int8_t { kNone = -1, kStatic, kDynamic };

/// Which experts live here, and how many rows they take.
struct Routing {
  std::int64_t experts;
  std::int64_t first;
  std::int64_t end;
  std::optional<std::int64_t> capacity;  ///< Each expert's rows, if they are dropped and padded.
};

Routing checked_routing(std::int64_t experts, c10::IntArrayRef range, std::int64_t drop_pad_mode,
                        std::int64_t capacity, Counting counting, const c10::SymInt& tokens) {
  const std::int64_t most = counting == Counting::kIndexedSizes ? 5120 : 10240;
  TORCH_CHECK(experts >= 1 && experts <= most, kInitRouting, ": expert_num must be from 1 to ",
              most, ", but got ", experts);
  TORCH_CHECK(
      range.empty() ||
          (range.size() == 2 && range[0] >= 0 && range[0] < range[1] && range[1] <= experts),
      kInitRouting,
      ": active_expert_range must be a start and a later end, from 0 to expert_num = ", experts,
      ", but got ", range);
  Routing routing{experts, range.empty() ? 0 : range[0], range.empty() ? experts : range[1], {}};
  if (drop_pad_mode == 0) return routing;
  TORCH_CHECK(routing.end - routing.first == experts, kInitRouting, ": with drop_pad_mode 1, ",
              "active_expert_range must hold all ", experts, " experts, but got ", range);
  TORCH_CHECK(capacity > 0 && tokens >= capacity, kInitRouting, ": expert_capacity must be from 1 ",
              "to the number of tokens, ", tokens, ", but got ", capacity);
  routing.capacity = capacity;
  return routing;
}

void check_routing_scales(const Checks& check, const Tensor& x, const Tensor& scale,
                          const Tensor& offset, QuantMode mode, const Routing& routing) {
  check.tensor("scale", scale, {at::kFloat});
  check.tensor("offset", offset, {at::kFloat});
  if (mode == QuantMode::kStatic) {
    TORCH_CHECK(scale.defined() && offset.defined(), kInitRouting,
                ": quant_mode 0 needs scale and offset, but got None");
    check.shape("scale", scale, {{1}});
    check.shape("offset", offset, {{1}});
    return;
  }
  TORCH_CHECK(!offset.defined(), kInitRouting, ": offset must be None unless quant_mode is 0");
  if (mode == QuantMode::kNone) {
    check.shape("scale", scale, {{x.sym_size(0)}});
  } else if (x.sym_size(0) != 0) {
    check.shape("scale", scale, {{1, x.sym_size(1)}, {routing.end - routing.first, x.sym_size(1)}});
  }
}

/// Where each choice of an expert goes.
struct Placement {
  RowTerms tokens;   ///< From rows of x to expanded rows.
  RowTerms experts;  ///< From active experts to expanded rows.
  Integers sizes;    ///< Of each active expert's group, before anything is dropped.
};

Placement place(const Tensor& expert_idx, const Routing& routing, std::int64_t rows, bool scatter,
                const Tensor& row_idx) {
  Integers keys = integers_of(expert_idx);
  // Gating gives a finished token expert_num, and expert maps give -1: both mean no expert.
  check_range(kInitRouting, "expert_idx", keys, -1, routing.experts);
  for (std::int64_t& key : keys) key = key < routing.first ? routing.experts + 1 : key;
  const Integers order = sorted_order(keys);
  auto* indices = row_idx.mutable_data_ptr<std::int32_t>();
  Placement placement{{}, {}, Integers(routing.end - routing.first)};
  for (std::int64_t i = 0; i < std::ssize(order); ++i) {
    const std::int64_t expert = keys[order[i]] - routing.first;
    std::int64_t row = -1;
    if (expert < std::ssize(placement.sizes)) {
      const std::int64_t rank = placement.sizes[expert]++;
      if (!routing.capacity) row = i;
      if (routing.capacity && rank < *routing.capacity) row = expert * *routing.capacity + rank;
    }
    indices[scatter ? i : order[i]] = static_cast<std::int32_t>(scatter ? order[i] : row);
    if (row < 0 || row >= rows) continue;
    placement.tokens.push_back({row, order[i] / expert_idx.size(1)});
    placement.experts.push_back({row, expert});
  }
  return placement;
}

/// `out` starts as zeros.
void write_counts(const Integers& sizes, const Routing& routing, Counting counting,
                  std::int64_t* out) {
  if (counting == Counting::kSizes || (routing.capacity && counting == Counting::kEnds)) {
    std::ranges::copy(sizes, out);
  } else if (counting == Counting::kEnds) {
    std::partial_sum(sizes.begin(), sizes.end(), out);
  } else {
    for (std::int64_t i = 0; i < std::ssize(sizes); ++i) {
      if (sizes[i] == 0) continue;
      *out++ = routing.first + i;
      *out++ = sizes[i];
    }
  }
}

void write_expanded(const Tensor& x, const Tensor& scale, const Tensor& offset, QuantMode mode,
                    const Placement& placement, const Tensor& expanded, const Tensor& row_scales) {
  if (mode == QuantMode::kNone) {
    mix_into(x, placement.tokens, expanded);
    if (scale.defined()) mix_into(scale.unsqueeze(1), placement.tokens, row_scales);
  } else if (mode == QuantMode::kStatic) {
    const Tensor values = x.to(at::kFloat).mul(scale).add_(offset).round_().clamp_(-128, 127);
    mix_into(values.nan_to_num_().to(at::kChar), placement.tokens, expanded);
  } else {
    const bool widens = scale.defined() || !x.is_floating_point();
    const Tensor values =
        mixed(widens ? x.to(at::kFloat) : x, placement.tokens, row_scales.size(0));
    if (scale.defined()) {
      values.mul_(scale.size(0) == 1 ? scale : mixed(scale, placement.experts, values.size(0)));
    }
    quantize_rows(values, expanded, row_scales);
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> init_routing_v2(
    const Tensor& x, const Tensor& expert_idx, const OptionalTensor& maybe_scale,
    const OptionalTensor& maybe_offset, c10::SymInt active_num, std::int64_t expert_capacity,
    std::int64_t expert_num, std::int64_t drop_pad_mode, std::int64_t expert_tokens_num_type,
    bool /*expert_tokens_num_flag: counting is free, so it is always done*/,
    std::int64_t quant_mode, c10::IntArrayRef active_expert_range, std::int64_t row_idx_type,
    std::optional<std::int64_t> x_dtype) {
  const Checks check(kInitRouting, "x", x);
  const auto check_choice = [](const char* argument, std::int64_t value, std::int64_t most) {
    TORCH_CHECK(value >= 0 && value <= most, kInitRouting, ": ", argument, " must be from 0 to ",
                most, ", but got ", value);
  };
  check_choice("drop_pad_mode", drop_pad_mode, 1);
  check_choice("expert_tokens_num_type", expert_tokens_num_type, 2);
  check_choice("row_idx_type", row_idx_type, 1);
  TORCH_CHECK(row_idx_type == 0 || drop_pad_mode == 0, kInitRouting,
              ": row_idx_type must be 0 with drop_pad_mode 1, but got 1");
  TORCH_CHECK(active_num >= -1, kInitRouting, ": active_num must be at least -1, but got ",
              active_num);
  TORCH_CHECK_NOT_IMPLEMENTED(quant_mode >= -1 && quant_mode <= 1, kInitRouting, ": quant_mode ",
                              quant_mode, " is not implemented, only -1, 0 and 1");
  const auto mode = static_cast<QuantMode>(quant_mode);
  const auto named = x_dtype ? element_type(*x_dtype) : std::nullopt;
  const bool hifloat8 = named && named->code == Code::kHiFloat8 && mode == QuantMode::kNone;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !x_dtype || hifloat8 || (named && named->name == element_type(x.scalar_type()).name),
      kInitRouting, ": an x_dtype other than that of x, or hifloat8, is not implemented");
  if (hifloat8) {
    check.tensor("a hifloat8 x", x, {at::kByte});
  } else {
    check.tensor("x", x, {at::kHalf, at::kBFloat16, at::kFloat, at::kChar});
  }
  check.rank("x", x, 2, 2);
  TORCH_CHECK(expert_idx.defined(), kInitRouting, ": expert_idx must be a tensor, but got None");
  check.tensor("expert_idx", expert_idx, {at::kInt});
  check.shape("expert_idx", expert_idx, {{x.sym_size(0), top_k_of(expert_idx)}});
  const auto counting = static_cast<Counting>(expert_tokens_num_type);
  const Routing routing = checked_routing(expert_num, active_expert_range, drop_pad_mode,
                                          expert_capacity, counting, x.sym_size(0));
  const Tensor& scale = or_undefined(maybe_scale);
  const Tensor& offset = or_undefined(maybe_offset);
  check_routing_scales(check, x, scale, offset, mode, routing);

  const c10::SymInt choices = expert_idx.sym_numel();
  const c10::SymInt rows = routing.capacity ? expert_num * expert_capacity
                           : active_num > 0 ? active_num.min(choices)
                                            : choices;
  const c10::ScalarType dtype = mode == QuantMode::kNone ? x.scalar_type() : at::kChar;
  Tensor expanded = routing.capacity
                        ? new_output({expert_num, expert_capacity, x.sym_size(1)}, dtype, x)
                        : new_output({rows, x.sym_size(1)}, dtype, x);
  Tensor row_idx = new_output({choices}, at::kInt, x);
  Tensor counts = counting == Counting::kIndexedSizes
                      ? new_output({expert_num, 2}, at::kLong, x)
                      : new_output({routing.end - routing.first}, at::kLong, x);
  Tensor row_scales = new_output({rows}, at::kFloat, x);
  if (x.is_meta()) return {expanded, row_idx, counts, row_scales};

  const at::AutoDispatchBelowADInplaceOrView below;
  const Placement placement =
      place(expert_idx, routing, rows.expect_int(), row_idx_type == 1, row_idx);
  std::fill_n(counts.mutable_data_ptr<std::int64_t>(), counts.numel(), 0);
  std::fill_n(row_scales.mutable_data_ptr<float>(), row_scales.numel(), 0.0F);
  write_counts(placement.sizes, routing, counting, counts.mutable_data_ptr<std::int64_t>());
  if (expanded.numel() > 0) write_expanded(x, scale, offset, mode, placement, expanded, row_scales);
  return {expanded, row_idx, counts, row_scales};
}

const Entries kEntries{
    {.name = "npu::npu_moe_token_permute", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_permute_grad", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_permute_grad_v2", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute_grad", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_token_unpermute_grad_v2", .lacks = "padded_mode"},
    {.name = "npu::npu_moe_init_routing_v2",
     .limits = "quant_mode above 1; an x_dtype other than that of x, or hifloat8"},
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
  m.def(
      "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
      "Tensor? offset=None, SymInt active_num=-1, int expert_capacity=-1, int expert_num=-1, "
      "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
      "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(init_routing_v2)));
}

}  // namespace foothill::npu::moe_routing
// NOLINTEND(performance-unnecessary-value-param)
