// Chooses the experts of each token.

#include "torch/ops/core/operator.h"

namespace foothill::npu::gating_top_k_ops {
namespace {

/// The positions of the `k` highest scores of each row, the highest first.
Tensor top_k_indices(const Tensor& scores, std::int64_t k) {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, k);
}

/// A dense copy in another dtype.
Tensor as_result(const Call& call, const Tensor& values, c10::ScalarType dtype) {
  return call.empty(values.sym_sizes(), dtype).copy_(values);
}

Results gating_top_k_softmax(const Call& call) {
  constexpr std::int64_t kMaxK = 1024;
  const Tensor x = call.tensor("x", kFloats, 2, 3);
  const Tensor finished =
      call.shaped("finished", {at::kBool}, {x.sym_sizes().slice(0, x.dim() - 1)});
  const std::int64_t k = call.integer("k");
  if (k < 0 || k > kMaxK || x.sym_size(-1) < k) {
    call.fail("The k should be in [0, ", x.sym_size(-1).min(kMaxK), "], but got ", k);
  }
  const bool is_v2 = call.has("renorm");
  const bool renorm = call.given("renorm") && call.mode("renorm", {0, 1}) == 1;
  const Tensor scores = renorm ? x : x.softmax(-1, at::kFloat);
  const bool rounds_first = !is_v2 && x.scalar_type() == at::kHalf;
  const Tensor chosen = top_k_indices(rounds_first ? scores.to(at::kHalf) : scores, k);
  const Tensor weights = scores.gather(-1, chosen);
  const Tensor y =
      as_result(call, renorm ? weights.softmax(-1, at::kFloat) : weights, x.scalar_type());
  const Tensor experts = as_result(call, chosen, at::kInt);
  if (finished.defined() && call.has_values()) {
    experts.masked_fill_(finished.unsqueeze(-1), x.size(-1));
  }
  const bool keeps_scores = call.flag("output_softmax") && !renorm;
  if (keeps_scores) return {y, experts, as_result(call, scores, at::kFloat)};
  if (is_v2) return {y, experts, call.empty({0}, at::kFloat)};
  const Tensor row_idx = call.empty_like(experts);
  if (call.has_values() && row_idx.numel() > 0) {
    row_idx.view({-1, k}).copy_(call.arange(row_idx.numel()).view({k, -1}).t());
  }
  return {y, experts, row_idx};
}

/// Whether scores are sigmoids, and not a softmax.
bool is_sigmoid(const Call& call) {
  const std::int64_t norm_type = call.integer("norm_type");
  call.implemented(norm_type == 0 || norm_type == 1, "norm_type ", norm_type);
  return norm_type == 1;
}

Tensor scores_of(const Tensor& x, bool sigmoid) {
  return sigmoid ? x.to(at::kFloat).sigmoid() : x.softmax(1, at::kFloat);
}

/// Experts form `count` groups, and a token chooses among its `kept` best ones.
struct ExpertGroups {
  ExpertGroups(const Call& call, const c10::SymInt& experts, std::int64_t k)
      : count(call.integer("group_count", 1)),
        kept(call.integer("k_group")),
        summed(call.mode("group_select_mode", {0, 1}) + 1) {
    constexpr std::int64_t kMaxExperts = 2048;
    const c10::SymInt size = experts / count;
    call.require(experts % count == 0 && size >= summed, "group_count must divide the ", experts,
                 " experts into groups of at least ", summed, ", but got ", count);
    call.require((size + 31) / 32 * 32 * count <= kMaxExperts, "there may be ", kMaxExperts,
                 " experts, counting each group up to a multiple of 32, but got ", experts, " in ",
                 count, " groups");
    call.require(kept >= 1 && kept <= count, "k_group must be from 1 to group_count = ", count,
                 ", but got ", kept);
    call.require(k >= 1 && size * kept >= k, "k must be from 1 to the ", size * kept,
                 " experts of k_group groups, but got ", k);
  }

  /// The scores, with -inf for the experts of the other groups.
  Tensor masked(const Tensor& scores) const {
    if (kept == count) return scores;
    const Tensor grouped = scores.unflatten(1, {count, -1});
    const Tensor totals = std::get<0>(grouped.topk(summed)).sum(-1);
    const Tensor dropped = totals.new_ones(totals.sizes(), at::kBool);
    dropped.scatter_(1, top_k_indices(totals, kept), 0);
    return grouped.masked_fill(dropped.unsqueeze(-1), -INFINITY).flatten(1);
  }

  std::int64_t count, kept;
  std::int64_t summed;  ///< A group's score is the sum of this many of its highest.
};

Results gating_top_k(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2);
  const bool sigmoid = is_sigmoid(call);
  const std::int64_t k = call.integer("k");
  const ExpertGroups groups(call, x.sym_size(1), k);
  const double scaling = call.real("routed_scaling_factor");
  const double eps = call.real("eps");
  const Tensor bias = call.shaped("bias", {x.scalar_type()}, {{x.sym_size(1)}});
  const Tensor input_ids = call.shaped("input_ids", kIndices, {{x.sym_size(0)}});
  const Tensor tid2eid = call.tensor("tid2eid", kIndices, 2);
  call.require(input_ids.defined() == tid2eid.defined(),
               "input_ids and tid2eid must be both provided or both omitted");
  if (tid2eid.defined()) call.check_shape("tid2eid", tid2eid, {{tid2eid.sym_size(0), k}});
  const Tensor y = call.empty({x.sym_size(0), k}, x.scalar_type());
  const Tensor expert_idx = call.empty({x.sym_size(0), k}, at::kInt);
  const Tensor scores = call.empty(x.sym_sizes(), at::kFloat);
  if (!call.has_values() || y.numel() == 0) return {y, expert_idx, scores};

  scores.copy_(scores_of(x, sigmoid));
  Tensor chosen;
  if (tid2eid.defined()) {
    chosen =
        tid2eid.index_select(0, call.indices("input_ids", 0, tid2eid.size(0) - 1)).to(at::kLong);
    call.check_range("the chosen rows of tid2eid", integers_of(chosen), 0, x.size(1) - 1);
  } else {
    chosen = top_k_indices(groups.masked(bias.defined() ? scores.add(bias) : scores), k);
  }
  const Tensor weights = scores.gather(1, chosen);
  if (sigmoid) weights.div_(weights.sum(1, /*keepdim=*/true).add_(eps));
  return {y.copy_(weights.mul_(scaling)), expert_idx.copy_(chosen),
          call.flag("out_flag") ? scores : mark_unwritten(scores)};
}

/// Without out_flag the scores are unwritten, and the true gradient needs them.
void recompute_scores(const Call& call, const Results& /*results*/, BackwardCall& backward) {
  if (call.flag("out_flag")) return;
  backward.set("x_norm", scores_of(call.tensor("x").detach(), is_sigmoid(call)));
}

Results gating_top_k_backward(const Call& call) {
  const bool sigmoid = is_sigmoid(call);
  const double eps = call.real("eps");
  const Tensor scores = call.tensor("x_norm", {at::kFloat}, 2);
  const Tensor grad_y = call.tensor("grad_y", kFloats, 2);
  call.check_shape("grad_y", grad_y, {{scores.sym_size(0), grad_y.sym_size(1)}});
  call.shaped("expertIdx", {at::kInt}, {grad_y.sym_sizes()});
  const Tensor dx = call.empty(scores.sym_sizes(), grad_y.scalar_type());
  if (!call.has_values()) return {dx};

  if (call.has("out_flag") && !call.flag("out_flag")) {
    report_argument(call, "the chip's gradient reads scores that only out_flag makes it write",
                    "Pass out_flag=True.");
  }
  const Tensor chosen = call.indices("expertIdx", 0, scores.size(1) - 1);
  const Tensor weights = scores.gather(1, chosen);
  const Tensor dweights = grad_y.to(at::kFloat).mul(call.real("routed_scaling_factor"));
  const Tensor dot = dweights.mul(weights).sum(1, /*keepdim=*/true);
  const Tensor dscores = scores.new_zeros(scores.sizes());
  if (!sigmoid) return {dx.copy_(dscores.scatter_add_(1, chosen, dweights).sub_(dot).mul_(scores))};
  const Tensor total = weights.sum(1, /*keepdim=*/true).add_(eps);
  dscores.scatter_add_(1, chosen, dweights.sub(dot.div(total)).div_(total));
  return {dx.copy_(dscores.mul_(scores).mul_(scores.neg().add_(1)))};
}

constexpr const char* kLimits = "`norm_type` other than 0 or 1";

const Operators kOperators{
    {.schema = "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> "
               "(Tensor, Tensor, Tensor)",
     .run = gating_top_k_softmax,
     .notes =
         "Of equal scores, the lower expert wins. float16 weights are ranked after rounding, as in "
         "upstream's test. A `finished` token gets the number of experts as its expert."},
    {.schema = "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, "
               "int? renorm=0, bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
     .run = gating_top_k_softmax,
     .notes =
         "`renorm=1` takes the softmax of the chosen logits alone. The third result is then empty, "
         "even with `output_softmax`."},
    {.schema = "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, "
               "Tensor? input_ids=None, Tensor? tid2eid=None, int k_group=1, int group_count=1, "
               "int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, "
               "float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)",
     .run = gating_top_k,
     .gradient = Backward{"foothill::moe_gating_top_k_backward", "x",
                          "grad_y=grad, expertIdx=result1, x_norm=result2", recompute_scores},
     .lacks = "renorm",
     .limits = kLimits,
     .notes = "`norm_type=1` scores by sigmoids, and normalises the chosen weights. `bias` affects "
              "only the choice, which `tid2eid[input_ids]` replaces. Without `out_flag`, the "
              "scores are unwritten and the backward pass is a hazard."},
    {.schema = "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, "
               "int renorm=0, int norm_type=0, float routed_scaling_factor=1.0, "
               "float eps=1e-20) -> Tensor",
     .run = gating_top_k_backward,
     .lacks = "renorm",
     .limits = kLimits},
    {.schema = "foothill::moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, "
               "Tensor expertIdx, int norm_type, bool out_flag, float routed_scaling_factor, "
               "float eps) -> Tensor",
     .run = gating_top_k_backward,
     .name = "npu_moe_gating_top_k"},
};

}  // namespace
}  // namespace foothill::npu::gating_top_k_ops
