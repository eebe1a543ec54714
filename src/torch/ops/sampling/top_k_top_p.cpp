// Top-k, top-p and min-p filtering of logits, and sampling from what is left.

#include "support/integers.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::top_k_top_p_ops {
namespace {

constexpr std::int64_t kMaxK = 1024;

Tensor logits_of(const Call& call) {
  Tensor logits = call.tensor("logits", kFloats, 2);
  call.require(logits.sym_size(1) > 0, "logits must have columns, but got shape ",
               logits.sym_sizes());
  return logits;
}

Results top_k_top_p(const Call& call) {
  const Tensor logits = logits_of(call);
  const Tensor p = call.shaped("p", {logits.scalar_type()}, {{logits.sym_size(0)}});
  const Tensor k = call.shaped("k", {at::kInt}, {{logits.sym_size(0)}});
  call.require(p.defined() || k.defined(), "p or k must be a tensor, but both are None");
  const Tensor out = call.empty_like(logits);
  if (!call.has_values()) return {out};

  const std::int64_t vocabulary = logits.size(1);
  const Integers counts = call.integers("k", 1, vocabulary);
  if (!counts.empty() && std::ranges::max(counts) > kMaxK) {
    report_argument(call,
                    c10::str("upstream documents k up to 1024, but got ", std::ranges::max(counts)),
                    "Keep k within 1024, or sort the logits instead.");
  }
  out.fill_(-INFINITY);
  for (std::int64_t row = 0; row < logits.size(0); ++row) {
    // Only what top-k keeps, ties included, needs sorting.
    const Tensor all = logits[row];
    const Tensor threshold =
        k.defined() ? std::get<0>(all.topk(counts[row], 0, true, /*sorted=*/false)).min()
                    : all.min();
    Tensor kept = all.lt(threshold).logical_not_().nonzero().squeeze(1);
    if (p.defined()) {
      const auto [ascending, order] = all.index_select(0, kept).sort(/*stable=*/true, 0, false);
      const Tensor cumulative = ascending.softmax(0, at::kFloat).cumsum(0);
      const auto dropped = cumulative.le(1 - p[row].item<float>()).sum().item<std::int64_t>();
      kept = kept.index_select(0, order.slice(0, smaller(dropped, order.size(0) - 1)));
    }
    out[row].index_copy_(0, kept, all.index_select(0, kept));
  }
  return {out};
}

struct Filters {
  std::int64_t k;  ///< 0 for none.
  float p, min_p;
  bool of_logits;
};

/// The probabilities and the columns of the tokens that pass. The likeliest comes first, unless
/// nothing needed them sorted.
std::pair<Tensor, Tensor> kept_tokens(const Call& call, const Tensor& row, const Filters& filters) {
  Tensor values = row;
  Tensor columns = call.arange(row.size(0));
  if (filters.k > 0 || filters.p < 1 || filters.min_p >= 1) {
    std::tie(values, columns) = row.sort(/*stable=*/true, 0, /*descending=*/true);
  }
  const auto keep_first = [&](std::int64_t count) {
    values = values.narrow(0, 0, count);
    columns = columns.narrow(0, 0, count);
  };
  if (filters.k > 0) keep_first(filters.k);
  if (filters.of_logits) values = values.softmax(0);
  if (filters.p < 1) {
    keep_first(larger(1, values.cumsum(0).sub_(values).lt(filters.p).sum().item<std::int64_t>()));
  }
  if (filters.min_p >= 1) keep_first(1);
  if (filters.min_p <= 0) return {values, columns};
  const Tensor likely = values.lt(values.max().mul_(std::min(filters.min_p, 1.0F))).logical_not_();
  return {values.masked_select(likely), columns.masked_select(likely)};
}

Results top_k_top_p_sample(const Call& call) {
  const Tensor logits = logits_of(call);
  const c10::SymInt batch = logits.sym_size(0);
  call.shaped("top_k", {at::kInt}, {{batch}});
  const Tensor top_p = call.shaped("top_p", {logits.scalar_type()}, {{batch}});
  const Tensor min_ps = call.shaped("min_ps", {logits.scalar_type()}, {{batch}});
  const std::string_view method = call.word("post_sample", {"qSample", "multiNomial", "None"});
  const Tensor q =
      method == "qSample" ? call.shaped("q", {at::kFloat}, {logits.sym_sizes()}) : Tensor();
  const std::int64_t max_k =
      call.given("ks_max") ? round_up(smaller(call.integer("ks_max", 1), kMaxK), 8) : kMaxK;
  const bool of_logits = !call.given("input_is_logits") || call.flag("input_is_logits");
  const bool returns_logits = call.flag("is_need_logits");
  const double epsilon = call.given("eps") ? call.real("eps") : 1e-8;
  const auto generator = call["generator"].toOptional<at::Generator>();
  const Tensor chosen = call.empty({batch}, at::kLong);
  const Tensor filtered = call.empty(logits.sym_sizes(), at::kFloat);
  if (!call.has_values() || batch == 0) return {chosen, filtered};

  const bool draws = method == "multiNomial";
  returns_logits ? filtered.fill_(of_logits ? -INFINITY : 0) : mark_unwritten(filtered);
  if (!q.defined()) report_ignored(call, "q", "unless post_sample is 'qSample'");
  const Tensor all_probs = draws ? call.zeros(logits.sym_sizes(), at::kFloat) : Tensor();
  const Tensor all_columns = draws ? call.zeros(logits.sym_sizes(), at::kLong) : Tensor();
  const Integers counts = call.integers("top_k");
  for (std::int64_t i = 0; i < logits.size(0); ++i) {
    const Tensor row = logits[i].to(at::kFloat);
    const std::int64_t k = counts[i] <= smaller(max_k, row.size(0)) ? larger(counts[i], 0) : 0;
    if (counts[i] > max_k && counts[i] < row.size(0)) {
      report_ignored(call, "top_k", c10::str("when it is above ", max_k, ", and keeps all tokens"));
    }
    const float min_p = min_ps.defined() ? min_ps[i].item<float>() : 0;
    auto [probs, columns] = kept_tokens(call, row, {k, top_p[i].item<float>(), min_p, of_logits});
    const std::int64_t count = columns.size(0);
    if (returns_logits) filtered[i].index_copy_(0, columns, row.index_select(0, columns));
    if (draws) {
      all_probs[i].narrow(0, 0, count).copy_(probs);
      all_columns[i].narrow(0, 0, count).copy_(columns);
      continue;
    }
    if (q.defined()) probs = probs.div(q[i].narrow(0, 0, count).abs().add_(epsilon));
    chosen[i].copy_(columns.take(probs.argmax()));
  }
  if (!draws) return {chosen, filtered};
  chosen.copy_(all_columns.gather(1, all_probs.multinomial(1, true, generator)).squeeze(1));
  return {chosen, filtered};
}

const Operators kOperators{
    {.schema = "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
     .run = top_k_top_p,
     .notes = "A `k` above 1,024 works, but is a hazard."},
    {.schema = "npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, "
               "float? eps=1e-8, bool? is_need_logits=False, int? top_k_guess=32, "
               "Tensor? min_ps=None, int? ks_max=1024, bool? input_is_logits=True, "
               "str? post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)",
     .run = top_k_top_p_sample,
     .seeded = true,
     .ignores = "top_k_guess",
     .notes = "`post_sample='multiNomial'` draws from `generator`. The second result is unwritten "
              "without `is_need_logits`. A `top_k` above `ks_max` keeps all tokens, and only "
              "`'qSample'` reads `q`: both are hazards."},
};

}  // namespace
}  // namespace foothill::npu::top_k_top_p_ops
