// What dispatch and combine share: where the experts are, and which rows go to each.
//
// A slot is an expert on a rank. The ranks of shared experts come first, with one slot each, and
// then come the routed experts. Rows leave a rank by slot and then by token, and wait for their
// expert by slot, then by the rank that they came from.

#pragma once

#include "torch/ops/collective/ranks.h"
#include "torch/ops/moe/expert_rows.h"

namespace foothill::npu::moe_distribute {

// Runs of arguments that the schemas share.
inline const std::string kGroup =
    "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, ";
inline const std::string kPlacement =
    "str group_tp=\"\", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, "
    "int shared_expert_num=1, int shared_expert_rank_num=0, ";
inline const std::string kSpecialExperts =
    "int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0";

/// Where the experts are, and how many tokens there may be.
struct Layout {
  Layout(const Call& call, const Ranks& group, const c10::SymInt& width)
      : call(call), group(group) {
    if (shared_ranks == 0) shared = 0;
    call.mode("expert_shard_type", {0});
    call.implemented(call.integer("tp_world_size", 0) <= 1, "a tp_world_size above 1");
    if (shared_ranks > 0) call.require_chip(Chips::kFromA3, "shared_expert_rank_num");
    if (all_experts > first_constant) call.require_chip(Chips::kFromA3, "const_expert_num");
    call.require(shared == 0 || shared_ranks % shared == 0, "shared_expert_num, ", shared,
                 ", must divide shared_expert_rank_num, but got ", shared_ranks);
    call.require(routed % (ranks - shared_ranks) == 0, "the ", ranks - shared_ranks,
                 " ranks of routed experts must divide moe_expert_num, but got ", routed);
    call.require(top_k >= 1 && top_k <= std::min<std::int64_t>(16, all_experts),
                 "expert_ids must have from 1 to 16 columns, and no more than the ", all_experts,
                 " experts, but got ", top_k);
    if (global_tokens == 0) global_tokens = tokens * ranks;
    call.require(
        global_tokens % ranks == 0 && global_tokens >= tokens * ranks,
        "global_bs must be 0, or ep_world_size times the largest batch, which is at least ", tokens,
        ", but got ", global_tokens);
    check_chip_limits(width);
    call.shaped("x_active_mask", {at::kBool}, {{tokens}, ids.sym_sizes()});
  }

  std::int64_t slots() const { return shared_ranks + routed; }
  std::int64_t slots_on(std::int64_t holder) const {
    return holder < shared_ranks ? 1 : routed / (ranks - shared_ranks);
  }
  std::int64_t first_slot(std::int64_t holder) const {
    return holder < shared_ranks ? holder
                                 : shared_ranks + (holder - shared_ranks) * slots_on(holder);
  }
  std::int64_t replicas() const { return shared_ranks / shared; }

  /// The most rows that can come to this rank.
  c10::SymInt capacity() const {
    if (rank >= shared_ranks) return global_tokens * std::min(slots_on(rank), top_k);
    return global_tokens / ranks * ((ranks + replicas() - 1) / replicas());
  }

  const Call& call;
  const Ranks& group;
  const std::int64_t ranks = group.size();
  const std::int64_t rank = group.own_rank("ep_rank_id");
  const std::int64_t routed = call.integer("moe_expert_num", 1, 1024);
  const std::int64_t shared_ranks = call.integer("shared_expert_rank_num", 0, ranks - 1);
  std::int64_t shared = call.integer("shared_expert_num", shared_ranks == 0 ? 0 : 1, 4);
  /// After the routed experts come those that give zeros, those that copy, and the constant ones.
  const std::int64_t first_copy = routed + special_experts("zero_expert_num");
  const std::int64_t first_constant = first_copy + special_experts("copy_expert_num");
  const std::int64_t all_experts = first_constant + special_experts("const_expert_num");
  const Tensor ids = call.tensor("expert_ids", {at::kInt}, 2);
  const c10::SymInt tokens = ids.sym_size(0);
  const std::int64_t top_k = ids.sym_size(1).guard_int(__FILE__, __LINE__);
  c10::SymInt global_tokens = call.integer("global_bs", 0, 512 * ranks);
  /// The chip's route between ranks, which sets the limits.
  const std::string_view path = call.text("comm_alg");

 private:
  std::int64_t special_experts(const char* name) const {
    return call.has(name) ? call.integer(name, 0, kMaxInt32) : 0;
  }

  void check_chip_limits(const c10::SymInt& width) const {
    const bool a2 = is_chip(Generation::kA2);
    const bool a3 = is_chip(Generation::kA3);
    if (a2 && !path.empty()) call.word("comm_alg", {"", "fullmesh", "hierarchy"});
    if (a3 && !path.empty()) call.word("comm_alg", {"", "fullmesh_v1", "fullmesh_v2", "hierarchy"});
    const bool hierarchy = path == "hierarchy";
    const bool large = a2 ? hierarchy : !a3 || (!hierarchy && path != "fullmesh_v2");
    const std::int64_t max_tokens = large ? 512 : 256;
    call.require(tokens >= 1 && tokens <= max_tokens, "a rank must have from 1 to ", max_tokens,
                 " tokens, but got ", tokens);
    const std::int64_t min_width = a3 ? 1024 : 1;
    const std::int64_t max_width = !a2 ? 8192 : large ? 10240 : 7168;
    call.require(width >= min_width && width <= max_width && (!a2 || width % 32 == 0),
                 "the hidden size must be from ", min_width, " to ", max_width,
                 a2 ? " and a multiple of 32" : "", ", but got ", width);
  }
};

/// What this rank sends. A choice is one of a token's `top_k` experts.
struct Outgoing {
  Outgoing(const Call& call, const Layout& layout)
      : experts(call.integers("expert_ids", 0, layout.all_experts - 1)),
        places(experts.size()),
        sizes(layout.slots()) {
    const std::int64_t k = layout.top_k;
    const Integers active = active_choices(call, layout);
    for (std::int64_t token = 0; token < layout.ids.size(0); ++token) {
      const auto first = experts.begin() + token * k;
      bool any = false;
      for (std::int64_t i = token * k; i < (token + 1) * k; ++i) {
        any |= active[i] != 0;
        if (active[i] == 0) experts[i] = -1;
        if (!is_routed(layout, i)) continue;
        call.require(std::find(first, experts.begin() + i, experts[i]) == experts.begin() + i,
                     "a token's expert_ids must differ, but row ", token, " has ", experts[i],
                     " twice");
        places[i] = sizes[layout.shared_ranks + experts[i]]++;
      }
      if (any) active_tokens.push_back(token);
    }
    for (std::int64_t i = 0; i < layout.shared; ++i) {
      shared_slots.push_back(i * layout.replicas() + layout.rank % layout.replicas());
      sizes[shared_slots.back()] = std::ssize(active_tokens);
    }
    starts = starts_of(sizes);
    for (std::int64_t holder = 0; holder < layout.ranks; ++holder) {
      const std::int64_t first = layout.first_slot(holder);
      of_rank.push_back(starts[first + layout.slots_on(holder)] - starts[first]);
    }
  }

  bool is_routed(const Layout& layout, std::int64_t choice) const {
    return experts[choice] >= 0 && experts[choice] < layout.routed;
  }

  Integers experts;  ///< Of each choice, or -1 if the mask leaves it out.
  Integers places;   ///< How many earlier choices go to the same expert.
  Integers sizes;    ///< Of each slot's rows.
  Integers starts, of_rank, active_tokens;
  Integers shared_slots;  ///< The replica of each shared expert that serves this rank.

 private:
  static Integers active_choices(const Call& call, const Layout& layout) {
    const Tensor mask = call.tensor("x_active_mask");
    if (!mask.defined()) return Integers(layout.ids.numel(), 1);
    const Tensor columns = mask.to(at::kInt).reshape({mask.size(0), -1});
    Integers flags = integers_of(columns.expand_as(layout.ids));
    call.require(mask.dim() == 2 || std::ranges::is_sorted(flags, std::greater()),
                 "in an x_active_mask of one dimension, every true must come before any false");
    return flags;
  }
};

}  // namespace foothill::npu::moe_distribute
