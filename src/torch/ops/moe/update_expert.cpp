// Balances the load of experts (EPLB): sends each choice to one of its expert's replicas.

#include "support/integers.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::update_expert_ops {
namespace {

/// Which choices of each token weigh enough to be sent.
Tensor unpruned_choices(const Call& call, const Tensor& ids) {
  const c10::SymInt k = ids.sym_size(1);
  const Tensor scales = call.shaped("expert_scales", kFloats, {ids.sym_sizes()});
  const Tensor threshold = call.shaped("pruning_threshold", {at::kFloat}, {{k}, {1, k}});
  const Tensor active = call.shaped("active_mask", {at::kBool}, {{ids.sym_size(0)}});
  Tensor kept = call.empty(ids.sym_sizes(), at::kBool).fill_(true);
  if (!scales.defined() && !threshold.defined() && !active.defined()) return kept;
  const Tensor weights = call.needed("expert_scales").to(at::kFloat);
  kept.copy_(weights.ge(weights.sum(1, /*keepdim=*/true).mul(call.needed("pruning_threshold"))));
  return active.defined() ? kept.logical_and_(active.unsqueeze(1)) : kept;
}

/// Each row of the table holds the number of an expert's replicas, and then the replicas.
Results update_expert(const Call& call) {
  const Tensor ids = call.tensor("expert_ids", kIndices, 2);
  const Tensor table = call.tensor("eplb_table", {at::kInt}, 2);
  call.require(table.sym_size(1) >= 2, "eplb_table must have at least 2 columns, but got shape ",
               table.sym_sizes());
  const bool by_rank = call.mode("balance_mode", {0, 1}) == 0;
  const std::int64_t ranks = by_rank ? call.integer("world_size", 2, 768) : 0;
  const std::int64_t rank = by_rank ? call.integer("local_rank_id", 0, ranks - 1) : 0;
  const Tensor kept = unpruned_choices(call, ids);
  const Tensor balanced = call.empty_like(ids);
  if (!call.has_values()) return {balanced, kept};

  Integers experts = call.integers("expert_ids", 0, table.size(0) - 1);
  const Integers entries = integers_of(table);
  for (std::int64_t i = 0; i < std::ssize(experts); ++i) {
    const std::int64_t* row = &entries[experts[i] * table.size(1)];
    call.require(row[0] >= 1 && row[0] < table.size(1), "row ", experts[i],
                 " of eplb_table must count from 1 to ", table.size(1) - 1, " replicas, but got ",
                 row[0]);
    experts[i] = row[1 + (by_rank ? rank / ceil_div(ranks, row[0]) : i / ids.size(1) % row[0])];
  }
  write_integers(experts, balanced);
  return {balanced, kept};
}

const Operators kOperators{
    {.schema = "npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, "
               "Tensor? expert_scales=None, Tensor? pruning_threshold=None, "
               "Tensor? active_mask=None, int local_rank_id=-1, int world_size=-1, "
               "int balance_mode=0) -> (Tensor, Tensor)",
     .run = update_expert,
     .chips = Chips::kFromA3,
     .notes = "A choice whose weight equals its threshold is not pruned, as in upstream's test."},
};

}  // namespace
}  // namespace foothill::npu::update_expert_ops
