// Permutes tokens by a map that has a flag for each token and expert.
//
// Without drop_and_pad every token has the same number of experts, and sorted_indices holds the
// permuted row of each choice. With it every expert has the same number of rows, and
// sorted_indices holds the token of each row.

#include <c10/core/GradMode.h>

#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/moe/expert_rows.h"

namespace foothill::npu::routing_map_ops {
namespace {

Tensor checked_map(const Call& call, const c10::SymInt& tokens) {
  call.needed("routing_map");
  Tensor map = call.tensor("routing_map", {at::kBool, at::kChar}, 2);
  call.shaped("routing_map", {}, {{tokens, map.sym_size(1)}});
  call.check_not_empty("routing_map", map);
  return map;
}

/// The choices of each token, for `rows` permuted rows of `groups` tokens or experts.
c10::SymInt rows_per_group(const Call& call, const c10::SymInt& rows, const c10::SymInt& groups) {
  call.require(groups > 0 && rows % groups == 0, "the ", rows,
               " permuted rows must be shared equally among ", groups,
               call.flag("drop_and_pad") ? " experts" : " tokens");
  return rows / groups;
}

/// The experts of each token in turn. Each token must have `top_k`.
Integers chosen_experts(const Call& call, const Tensor& map, std::int64_t top_k) {
  // Autograd follows these operators, so a tensor of zeros may arrive without memory.
  const Tensor dense = (map._is_zerotensor() ? map.clone() : map).contiguous();
  const auto* flag = static_cast<const std::uint8_t*>(dense.const_data_ptr());
  const std::int64_t experts = map.size(1);
  Integers chosen(map.size(0) * top_k + experts + 1);
  std::int64_t* next = chosen.data();
  for (std::int64_t token = 0; token < map.size(0); ++token) {
    const std::int64_t* first = next;
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      *next = expert;
      next += *flag++ != 0 ? 1 : 0;
    }
    call.require(next - first == top_k,
                 "the number of each token's experts in routing_map must be ", top_k, ", but got ",
                 next - first, " for token ", token);
  }
  chosen.resize(next - chosen.data());
  return chosen;
}

/// The flat positions of the flags that are set, token by token or expert by expert.
Tensor set_positions(const Call& call, const Tensor& map, const c10::SymInt& top_k,
                     bool by_expert) {
  if (!call.has_values()) {
    // In a traced graph, the faster nonzero_static would be reported as one that a chip lacks.
    const Tensor flags = map.ne(0);
    return (by_expert ? flags.t() : flags)
        .flatten()
        .argsort(/*stable=*/true, 0, /*descending=*/true)
        .narrow_symint(0, 0, map.sym_size(0) * top_k);
  }
  const std::int64_t tokens = map.size(0), experts = map.size(1), choices = top_k.expect_int();
  const Integers chosen = chosen_experts(call, map, choices);
  Integers positions = by_expert ? sorted_order(chosen) : Integers(chosen.size());
  for (std::int64_t i = 0; i < std::ssize(positions); ++i) {
    positions[i] = by_expert ? chosen[positions[i]] * tokens + positions[i] / choices
                             : i / choices * experts + chosen[i];
  }
  return tensor_of(positions, map);
}

/// For each padded row, its flat position in a table of experts by tokens.
Tensor padded_positions(const Call& call, const Tensor& token_of_row, const c10::SymInt& tokens,
                        const c10::SymInt& experts) {
  const c10::SymInt capacity = rows_per_group(call, token_of_row.sym_size(0), experts);
  return token_of_row.reshape_symint({experts, capacity})
      .add(call.arange(experts).mul(tokens).unsqueeze(1))
      .flatten();
}

/// A table of tokens by experts, with these values at flat positions of its transpose.
Tensor scatter_to_table(const Call& call, const Tensor& positions, const Tensor& values,
                        const c10::SymInt& tokens, const c10::SymInt& experts) {
  const Tensor table = call.zeros({experts * tokens}, values.scalar_type());
  return table.index_add_(0, positions, values).view_symint({experts, tokens}).t().contiguous();
}

/// Adds up each token's rows in float32.
Tensor sum_by_token(const Call& call, const Tensor& rows, const Tensor& token_of_row,
                    const c10::SymInt& tokens) {
  return call.zeros({tokens, rows.sym_size(1)}, at::kFloat)
      .index_add(0, token_of_row, rows.to(at::kFloat));
}

Results permute(const Call& call) {
  const Tensor tokens = call.tensor("tokens", kFloats, 2);
  const c10::SymInt count = tokens.sym_size(0);
  const Tensor map = checked_map(call, count);
  const c10::SymInt experts = map.sym_size(1);
  const Tensor probs = call.shaped("probs", kFloats, {map.sym_sizes()});
  const c10::SymInt wanted =
      call.given("num_out_tokens") ? call.integer("num_out_tokens", 0) : count;
  call.require(wanted <= map.sym_numel(), "num_out_tokens must be at most the ", map.sym_numel(),
               " flags of routing_map, but got ", wanted);
  const auto probs_at = [&](const Tensor& positions) {
    return probs.t().flatten().index_select(0, positions);
  };
  if (!call.flag("drop_and_pad")) {
    const c10::SymInt top_k = wanted / count;
    const Tensor chosen =
        call.has_values() ? tensor_of(chosen_experts(call, map, top_k.expect_int()), map)
                          : set_positions(call, map, top_k, /*by_expert=*/false).remainder(experts);
    const Results permuted =
        invoke("npu_moe_token_permute", {tokens, chosen.view_symint({count, top_k})});
    return {
        permuted[0],
        probs.defined() ? probs_at(set_positions(call, map, top_k, /*by_expert=*/true)) : Tensor(),
        permuted[1]};
  }
  // An expert takes its own tokens first, and then others' as padding.
  const Tensor order = map.ne(0).t().argsort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor token_of_row = order.narrow_symint(1, 0, wanted / experts).flatten();
  // Through float32, a token's gradient is rounded once.
  const Tensor source =
      tokens.requires_grad() && c10::GradMode::is_enabled() ? tokens.to(at::kFloat) : tokens;
  return {
      source.index_select(0, token_of_row).to(tokens.scalar_type()),
      probs.defined() ? probs_at(padded_positions(call, token_of_row, count, experts)) : Tensor(),
      token_of_row.to(at::kInt)};
}

Results permute_grad(const Call& call) {
  const Tensor grad = call.tensor("permuted_token_out_grad", kFloats, 2);
  const c10::SymInt rows = grad.sym_size(0);
  const c10::SymInt tokens = call.size("tokens_num");
  const c10::SymInt experts = call.size("experts_num");
  const Tensor map = checked_map(call, tokens);
  call.shaped("routing_map", {}, {{tokens, experts}});
  const Tensor indices = call.shaped("sorted_indices", {at::kInt}, {{rows}});
  const Tensor probs_grad = call.shaped("probs_grad", kFloats, {{rows}});
  Tensor tokens_grad, positions;
  if (call.flag("drop_and_pad")) {
    const Tensor token_of_row = call.indices("sorted_indices", 0, tokens - 1);
    tokens_grad = sum_by_token(call, grad, token_of_row, tokens).to(grad.scalar_type());
    positions = padded_positions(call, token_of_row, tokens, experts);
  } else {
    const c10::SymInt top_k = rows_per_group(call, rows, tokens);
    const Results summed =
        invoke("npu_moe_token_permute_grad_v2", {grad, indices, tokens, grad.scalar_type(), top_k});
    tokens_grad = summed[0].toTensor();
    if (probs_grad.defined()) positions = set_positions(call, map, top_k, /*by_expert=*/true);
  }
  if (!probs_grad.defined()) return {tokens_grad, Tensor()};
  return {tokens_grad, scatter_to_table(call, positions, probs_grad, tokens, experts)};
}

/// Checks restore_shape, and gives its number of tokens.
std::int64_t restored_tokens(const Call& call, const Tensor& rows) {
  const Integers shape = call.integers("restore_shape", 1, 1 << 24);
  call.require(shape.size() == 2 && rows.sym_size(1) == shape[1],
               "restore_shape must be the number of tokens and ", rows.sym_size(1), ", but got ",
               c10::IntArrayRef(shape));
  return shape[0];
}

Tensor checked_probs(const Call& call, std::int64_t tokens) {
  const Tensor probs = call.tensor("probs", kFloats, 2);
  const Tensor table = call.given("routing_map") ? checked_map(call, tokens) : probs;
  return probs.defined() ? call.shaped("probs", {}, {{tokens, table.sym_size(1)}}) : probs;
}

/// Also gives what the gradient needs, and the weight of each row or choice.
Results unpermute_in_full(const Call& call) {
  const Tensor rows = call.tensor("permuted_tokens", kFloats, 2);
  const std::int64_t tokens = restored_tokens(call, rows);
  const Tensor indices = call.shaped("sorted_indices", {at::kInt}, {{rows.sym_size(0)}});
  const Tensor probs = checked_probs(call, tokens);
  Tensor weights;
  if (call.flag("drop_and_pad")) {
    const Tensor token_of_row = call.indices("sorted_indices", 0, tokens - 1);
    if (probs.defined()) {
      weights = probs.t().flatten().index_select(
          0, padded_positions(call, token_of_row, tokens, probs.sym_size(1)));
    }
    const Tensor terms = probs.defined() ? rows.to(at::kFloat).mul(weights.unsqueeze(1)) : rows;
    const auto [sorted, order] = indices.sort(/*stable=*/std::optional(true), 0);
    return {sum_by_token(call, terms, token_of_row, tokens).to(rows.scalar_type()),
            order.to(at::kInt), sorted, weights};
  }
  const c10::SymInt top_k = rows_per_group(call, rows.sym_size(0), tokens);
  if (probs.defined()) {
    weights = probs.flatten().index_select(
        0, set_positions(call, checked_map(call, tokens), top_k, /*by_expert=*/false));
  }
  const Tensor factors =
      probs.defined() ? weights : call.empty({rows.sym_size(0)}, at::kFloat).fill_(1);
  const Results summed =
      invoke("npu_moe_token_unpermute", {rows, indices, factors.view_symint({tokens, top_k})});
  return {summed[0], dense_copy(indices), dense_copy(indices), weights};
}

Results unpermute_grad(const Call& call) {
  const Tensor grad = call.tensor("unpermuted_tokens_grad", kFloats, 2);
  const c10::ScalarType dtype = grad.scalar_type();
  const std::int64_t tokens = restored_tokens(call, grad);
  call.shaped("unpermuted_tokens_grad", {}, {{tokens, grad.sym_size(1)}});
  const c10::SymInt rows = call.tensor("out_index", {at::kInt}, 1).sym_size(0);
  call.shaped("permuted_token_id", {at::kInt}, {{rows}});
  const Tensor permuted = call.shaped("permuted_tokens", {dtype}, {{rows, grad.sym_size(1)}});
  const Tensor probs = checked_probs(call, tokens);
  const bool padded = call.flag("drop_and_pad");
  // Either way, out_index lists the rows token by token.
  const Tensor owners =
      padded ? call.indices("permuted_token_id", 0, tokens - 1)
             : call.arange(rows).floor_divide(rows_per_group(call, rows, tokens).max(1));
  const Tensor order = call.indices("out_index", 0, rows - 1);
  const Tensor token_of_row = call.zeros({rows}, at::kLong).index_copy_(0, order, owners);
  const Tensor row_grad = grad.index_select(0, token_of_row);
  if (!probs.defined()) return {row_grad, Tensor()};

  call.needed("permuted_tokens");
  const c10::SymInt experts = probs.sym_size(1);
  Tensor positions;
  if (padded) {
    positions = padded_positions(call, token_of_row, tokens, experts);
  } else {
    const Tensor flags =
        set_positions(call, checked_map(call, tokens), rows / tokens, /*by_expert=*/false);
    positions = call.zeros({rows}, at::kLong)
                    .index_copy_(0, order, flags.remainder(experts).mul_(tokens).add_(owners));
  }
  const Tensor wide = row_grad.to(at::kFloat);
  const Tensor weights = probs.t().flatten().index_select(0, positions);
  return {wide.mul(weights.unsqueeze(1)).to(dtype),
          scatter_to_table(call, positions, wide.mul(permuted).sum(1), tokens, experts).to(dtype)};
}

const std::string kUnpermute =
    "npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices, "
    "int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None, "
    "bool drop_and_pad=False) -> ";
constexpr const char* kNotes =
    "Without `drop_and_pad`, all tokens need the same number of experts. Its behaviour is inferred "
    "from upstream's tests.";

const Operators kOperators{
    {.schema = "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, "
               "Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False) -> "
               "(Tensor, Tensor, Tensor)",
     .run = permute,
     .gradient = Autodiff{},
     .notes = kNotes},
    {.schema = "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, "
               "Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, "
               "SymInt experts_num, SymInt tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
     .run = permute_grad},
    {.schema = kUnpermute + "Tensor",
     .run = [](const Call& call) { return Results{unpermute_in_full(call)[0]}; },
     .gradient = Autodiff{},
     .notes = kNotes},
    {.schema = "_" + kUnpermute + "(Tensor, Tensor, Tensor, Tensor)",
     .run = unpermute_in_full,
     .gradient = Autodiff{.statistics = {3}}},
    {.schema = "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, "
               "Tensor out_index, Tensor permuted_token_id, Tensor? routing_map, "
               "Tensor? permuted_tokens, Tensor? probs, bool drop_and_pad, "
               "int[] restore_shape) -> (Tensor, Tensor)",
     .run = unpermute_grad},
};

}  // namespace
}  // namespace foothill::npu::routing_map_ops
