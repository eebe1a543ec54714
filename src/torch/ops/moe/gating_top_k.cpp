// Chooses the experts of each token. Of equal scores, the lower expert wins.

#include <torch/library.h>

#include <limits>
#include <tuple>

#include "support/integers.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/moe/expert_rows.h"

namespace foothill::npu::moe_gating {
namespace {

using OptionalTensor = std::optional<Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

/// The positions of the `k` highest scores of each row, the highest first.
Tensor best(const Tensor& scores, std::int64_t k) {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, k);
}

/// Checks what both versions of the softmax gate take, and gives `k`.
std::int64_t checked_choices(const Call& call) {
  constexpr std::int64_t kMostChoices = 1024;
  const Tensor x = call.tensor("x", kFloats);
  call.tensor("x", {}, 2, 3);
  call.shaped("finished", {at::kBool}, {x.sym_sizes().slice(0, x.dim() - 1)});
  const std::int64_t k = call.integer("k");
  TORCH_CHECK(k >= 0 && k <= kMostChoices && x.sym_size(-1) >= k, call.op(),
              ": The k should be in [0, ", x.sym_size(-1).min(kMostChoices), "], but got ", k);
  return k;
}

/// A dense copy in another dtype.
Tensor as_result(const Call& call, const Tensor& values, c10::ScalarType dtype) {
  return call.empty(values.sym_sizes(), dtype).copy_(values);
}

/// A finished token gets the number of experts as its expert.
Tensor unless_finished(const Call& call, const Tensor& chosen) {
  Tensor experts = as_result(call, chosen, at::kInt);
  const Tensor finished = call.tensor("finished");
  if (!finished.defined() || !call.has_values()) return experts;
  return experts.masked_fill_(finished.unsqueeze(-1), call.tensor("x").size(-1));
}

Results gating_top_k_softmax(const Call& call) {
  const std::int64_t k = checked_choices(call);
  const Tensor x = call.tensor("x");
  const Tensor weights = x.softmax(-1, at::kFloat);
  // Upstream's test ranks float16 weights after rounding them, and only those.
  const Tensor chosen = best(x.scalar_type() == at::kHalf ? weights.to(at::kHalf) : weights, k);
  const Tensor row_idx = call.empty(chosen.sym_sizes(), at::kInt);
  if (call.has_values() && row_idx.numel() > 0) {
    row_idx.view({-1, k}).copy_(call.arange(row_idx.numel()).view({k, -1}).t());
  }
  return {as_result(call, weights.gather(-1, chosen), x.scalar_type()),
          unless_finished(call, chosen), row_idx};
}

Results gating_top_k_softmax_v2(const Call& call) {
  const std::int64_t k = checked_choices(call);
  const bool renorm = call.given("renorm") && call.mode("renorm", {0, 1}) == 1;
  const Tensor x = call.tensor("x");
  const Tensor scores = renorm ? x : x.softmax(-1, at::kFloat);
  const Tensor chosen = best(scores, k);
  const Tensor weights = scores.gather(-1, chosen);
  return {as_result(call, renorm ? weights.softmax(-1, at::kFloat) : weights, x.scalar_type()),
          unless_finished(call, chosen),
          call.flag("output_softmax") && !renorm ? as_result(call, scores, at::kFloat)
                                                 : call.empty({0}, at::kFloat)};
}

/// Which choices of each token weigh enough to be sent.
Tensor unpruned(const Call& call, const Tensor& ids) {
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
  call.require_chip(Chips::kFromA3, "this operator");
  const Tensor ids = call.tensor("expert_ids", kIndices, 2);
  const Tensor table = call.tensor("eplb_table", {at::kInt}, 2);
  call.require(table.sym_size(1) >= 2, "eplb_table must have at least 2 columns, ",
               "but got shape ", table.sym_sizes());
  const bool by_rank = call.mode("balance_mode", {0, 1}) == 0;
  const std::int64_t ranks = by_rank ? call.integer("world_size", 2, 768) : 0;
  const std::int64_t rank = by_rank ? call.integer("local_rank_id", 0, ranks - 1) : 0;
  const Tensor kept = unpruned(call, ids);
  const Tensor balanced = call.empty(ids.sym_sizes(), ids.scalar_type());
  if (!call.has_values()) return {balanced, kept};

  Integers experts = call.integers("expert_ids", 0, table.size(0) - 1);
  const Integers entries = integers_of(table);
  for (std::int64_t i = 0; i < std::ssize(experts); ++i) {
    const std::int64_t* row = &entries[experts[i] * table.size(1)];
    TORCH_CHECK(row[0] >= 1 && row[0] < table.size(1), call.op(), ": row ", experts[i],
                " of eplb_table must count from 1 to ", table.size(1) - 1, " replicas, but got ",
                row[0]);
    experts[i] = row[1 + (by_rank ? rank / ceil_div(ranks, row[0]) : i / ids.size(1) % row[0])];
  }
  write_integers(experts, balanced);
  return {balanced, kept};
}

const Operators kGates{
    {.schema = "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> "
               "(Tensor, Tensor, Tensor)",
     .run = gating_top_k_softmax},
    {.schema = "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, "
               "int? renorm=0, bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
     .run = gating_top_k_softmax_v2},
    {.schema = "npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, "
               "Tensor? expert_scales=None, Tensor? pruning_threshold=None, "
               "Tensor? active_mask=None, int local_rank_id=-1, int world_size=-1, "
               "int balance_mode=0) -> (Tensor, Tensor)",
     .run = update_expert},
};

/// Whether scores are sigmoids, and not a softmax.
bool checked_sigmoid(const Call& check, std::int64_t renorm, std::int64_t norm_type) {
  check.require<c10::NotImplementedError>(renorm == 0, "renorm ", renorm,
                                          " is not implemented, only 0");
  check.require<c10::NotImplementedError>(norm_type == 0 || norm_type == 1, "norm_type ", norm_type,
                                          " is not implemented, only 0 and 1");
  return norm_type == 1;
}

/// Experts form `count` groups, and a token chooses among its `kept` best ones.
struct ExpertGroups {
  std::int64_t count;
  std::int64_t kept;
  std::int64_t select_mode;  ///< A group scores its best expert's score, or for 1 its best two's.

  void check(const char* op, const c10::SymInt& experts, std::int64_t k) const {
    constexpr std::int64_t kMostExperts = 2048;
    TORCH_CHECK(select_mode == 0 || select_mode == 1, op,
                ": group_select_mode must be 0 or 1, but got ", select_mode);
    TORCH_CHECK(count > 0 && experts % count == 0 && experts / count > select_mode, op,
                ": group_count must divide the ", experts, " experts into groups of at least ",
                select_mode + 1, ", but got ", count);
    TORCH_CHECK((experts / count + 31) / 32 * 32 * count <= kMostExperts, op, ": there may be ",
                kMostExperts, " experts, counting each group up to a multiple of 32, but got ",
                experts, " in ", count, " groups");
    TORCH_CHECK(kept >= 1 && kept <= count, op, ": k_group must be from 1 to group_count = ", count,
                ", but got ", kept);
    TORCH_CHECK(k >= 1 && experts / count * kept >= k, op, ": k must be from 1 to the ",
                experts / count * kept, " experts of k_group groups, but got ", k);
  }

  Tensor without_losers(const Tensor& scores) const {
    if (kept == count) return scores;
    const Tensor grouped = scores.unflatten(1, {count, -1});
    const Tensor merit = std::get<0>(grouped.topk(select_mode + 1)).sum(-1);
    const Tensor lost = merit.new_ones(merit.sizes(), at::kBool).scatter_(1, best(merit, kept), 0);
    return grouped.masked_fill(lost.unsqueeze(-1), -std::numeric_limits<float>::infinity())
        .flatten(1);
  }
};

Tensor looked_up_experts(const char* op, const Tensor& input_ids, const Tensor& tid2eid,
                         std::int64_t experts) {
  check_range(op, "input_ids", integers_of(input_ids), 0, tid2eid.size(0) - 1);
  Tensor chosen = tid2eid.index_select(0, input_ids).to(at::kLong);
  check_range(op, "the chosen rows of tid2eid", integers_of(chosen), 0, experts - 1);
  return chosen;
}

ThreeTensors gating_top_k(const Tensor& x, std::int64_t k, const OptionalTensor& maybe_bias,
                          const OptionalTensor& maybe_input_ids,
                          const OptionalTensor& maybe_tid2eid, std::int64_t k_group,
                          std::int64_t group_count, std::int64_t group_select_mode,
                          std::int64_t renorm, std::int64_t norm_type, bool out_flag,
                          double scaling, double eps) {
  const Call check("npu_moe_gating_top_k", "x", x);
  check.check_tensor("x", x, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_rank("x", x, 2, 2);
  const bool sigmoid = checked_sigmoid(check, renorm, norm_type);
  const ExpertGroups groups{group_count, k_group, group_select_mode};
  groups.check(check.op(), x.sym_size(1), k);
  const Tensor& bias = or_undefined(maybe_bias);
  check.check_tensor("bias, like x,", bias, {x.scalar_type()});
  check.check_shape("bias", bias, {{x.sym_size(1)}});
  const Tensor& input_ids = or_undefined(maybe_input_ids);
  const Tensor& tid2eid = or_undefined(maybe_tid2eid);
  check.require(input_ids.defined() == tid2eid.defined(),
                "input_ids and tid2eid must be both provided or both omitted");
  check.check_tensor("input_ids", input_ids, {at::kInt, at::kLong});
  check.check_shape("input_ids", input_ids, {{x.sym_size(0)}});
  check.check_tensor("tid2eid", tid2eid, {at::kInt, at::kLong});
  check.check_rank("tid2eid", tid2eid, 2, 2);
  if (tid2eid.defined()) check.check_shape("tid2eid", tid2eid, {{tid2eid.sym_size(0), k}});
  Tensor y = new_output({x.sym_size(0), k}, x.scalar_type(), x);
  Tensor expert_idx = new_output({x.sym_size(0), k}, at::kInt, x);
  Tensor scores = new_output(x.sym_sizes(), at::kFloat, x);
  if (x.is_meta() || y.numel() == 0) return {y, expert_idx, scores};

  const at::AutoDispatchBelowADInplaceOrView below;
  scores.copy_(sigmoid ? x.to(at::kFloat).sigmoid() : x.softmax(1, at::kFloat));
  const Tensor chosen =
      tid2eid.defined()
          ? looked_up_experts(check.op(), input_ids, tid2eid, x.size(1))
          : best(groups.without_losers(bias.defined() ? scores.add(bias) : scores), k);
  const Tensor weights = scores.gather(1, chosen);
  if (sigmoid) weights.div_(weights.sum(1, /*keepdim=*/true).add_(eps));
  y.copy_(weights.mul_(scaling));
  expert_idx.copy_(chosen);
  return {y, expert_idx, out_flag ? scores : mark_unwritten(scores)};
}

Tensor gating_top_k_backward(const Tensor& scores, const Tensor& grad_y, const Tensor& expert_idx,
                             std::int64_t renorm, std::int64_t norm_type, double scaling,
                             double eps) {
  const Call check("npu_moe_gating_top_k_backward", "x_norm", scores);
  const bool sigmoid = checked_sigmoid(check, renorm, norm_type);
  check.require(grad_y.defined() && expert_idx.defined(),
                "grad_y and expertIdx must be tensors, but got None");
  check.check_tensor("x_norm", scores, {at::kFloat});
  check.check_rank("x_norm", scores, 2, 2);
  check.check_tensor("grad_y", grad_y, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_rank("grad_y", grad_y, 2, 2);
  check.check_shape("grad_y", grad_y, {{scores.sym_size(0), grad_y.sym_size(1)}});
  check.check_tensor("expertIdx", expert_idx, {at::kInt});
  check.check_shape("expertIdx, like grad_y,", expert_idx, {grad_y.sym_sizes()});
  Tensor dx = new_output(scores.sym_sizes(), grad_y.scalar_type(), scores);
  if (scores.is_meta()) return dx;

  check.check_range("expertIdx", integers_of(expert_idx), 0, scores.size(1) - 1);
  const at::AutoDispatchBelowADInplaceOrView below;
  const Tensor chosen = expert_idx.to(at::kLong);
  const Tensor weights = scores.gather(1, chosen);
  const Tensor dweights = grad_y.to(at::kFloat).mul(scaling);
  const Tensor overlap = dweights.mul(weights).sum(1, /*keepdim=*/true);
  const Tensor dscores = scores.new_zeros(scores.sizes());
  if (sigmoid) {
    const Tensor total = weights.sum(1, /*keepdim=*/true).add_(eps);
    dscores.scatter_add_(1, chosen, dweights.sub(overlap.div(total)).div_(total));
    return dx.copy_(dscores.mul_(scores).mul_(scores.neg().add_(1)));
  }
  return dx.copy_(dscores.scatter_add_(1, chosen, dweights).sub_(overlap).mul_(scores));
}

ThreeTensors gating_with_gradient(const Tensor& x, std::int64_t k, const OptionalTensor& bias,
                                  const OptionalTensor& input_ids, const OptionalTensor& tid2eid,
                                  std::int64_t k_group, std::int64_t group_count,
                                  std::int64_t group_select_mode, std::int64_t renorm,
                                  std::int64_t norm_type, bool out_flag, double scaling,
                                  double eps) {
  static const auto forward = typed_operator<decltype(gating_top_k)>("npu::npu_moe_gating_top_k");
  static const auto backward =
      typed_operator<decltype(gating_top_k_backward)>("npu::npu_moe_gating_top_k_backward");
  constexpr const char* kOp = "npu_moe_gating_top_k";
  check_no_gradient(kOp, "bias", or_undefined(bias));
  const bool wanted = wants_gradient(kOp, x);
  auto [y, expert_idx, scores] =
      call_below_autograd(forward, x, k, bias, input_ids, tid2eid, k_group, group_count,
                          group_select_mode, renorm, norm_type, out_flag || wanted, scaling, eps);
  if (!wanted) return {y, expert_idx, scores};
  attach_gradient(kOp, y, {x}, {scores, expert_idx}, [=](const Tensor& dy, const Tensors& saved) {
    return Tensors{backward.call(saved[0], dy, saved[1], renorm, norm_type, scaling, eps)};
  });
  if (out_flag) return {y, expert_idx, scores};
  report_in_backward(kOp, y, "the chip's gradient reads scores that only out_flag makes it write",
                     "Pass out_flag=True.");
  return {y, expert_idx, mark_unwritten(scores.clone())};
}

constexpr const char* kGateLimits = "norm_type other than 0 or 1";

const Entries kEntries{
    {"npu::npu_moe_gating_top_k", /*tuned=*/false, "renorm", kGateLimits},
    {"npu::npu_moe_gating_top_k_backward", /*tuned=*/false, "renorm", kGateLimits},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
      "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
      "int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, "
      "float eps=1e-20) -> (Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(gating_top_k)));
  m.impl("npu_moe_gating_top_k", c10::DispatchKey::Autograd, TORCH_FN(gating_with_gradient));
  m.def(
      "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, "
      "int renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor",
      on_any_device(TORCH_FN(gating_top_k_backward)));
}

}  // namespace foothill::npu::moe_gating
