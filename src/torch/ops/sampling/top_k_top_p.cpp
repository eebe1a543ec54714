// Choosing the next token, and moving a batch on to it.

#include <ATen/core/Generator.h>

#include <algorithm>

#include "chip/chip.h"
#include "support/integers.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::next_tokens {
namespace {

constexpr std::int64_t kMostK = 1024;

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
  const Tensor out = call.empty(logits.sym_sizes(), logits.scalar_type());
  if (!call.has_values()) return {out};

  const std::int64_t words = logits.size(1);
  const Integers counts = call.integers("k", 1, words);
  if (const auto most = std::ranges::max_element(counts); most != counts.end() && *most > kMostK) {
    report_argument(call.op(), c10::str("upstream documents k up to 1024, but got ", *most),
                    "Keep k within 1024, or sort the logits instead.");
  }
  out.fill_(-INFINITY);
  for (std::int64_t row = 0; row < logits.size(0); ++row) {
    // Only what top-k keeps, ties included, needs sorting.
    const Tensor all = logits[row];
    const Tensor least = k.defined()
                             ? std::get<0>(all.topk(counts[row], 0, true, /*sorted=*/false)).min()
                             : all.min();
    Tensor kept = all.lt(least).logical_not_().nonzero().squeeze(1);
    if (p.defined()) {
      const auto [rising, order] = all.index_select(0, kept).sort(/*stable=*/true, 0, false);
      const Tensor below = rising.softmax(0, at::kFloat).cumsum(0);
      const auto dropped = below.le(1 - p[row].item<float>()).sum().item<std::int64_t>();
      kept = kept.index_select(0, order.slice(0, smaller(dropped, order.size(0) - 1)));
    }
    out[row].index_copy_(0, kept, all.index_select(0, kept));
  }
  return {out};
}

struct Filters {
  std::int64_t k;  ///< 0 for none.
  float p;
  float min_p;
  bool of_logits;
};

/// The probabilities and the columns of the tokens that pass. The likeliest comes first, unless
/// nothing needed them sorted.
std::pair<Tensor, Tensor> survivors(const Call& call, const Tensor& row, const Filters& filters) {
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
  const std::int64_t most_k =
      call.given("ks_max") ? round_up(smaller(call.integer("ks_max", 1), kMostK), 8) : kMostK;
  const bool of_logits = !call.given("input_is_logits") || call.flag("input_is_logits");
  const Tensor chosen = call.empty({batch}, at::kLong);
  const Tensor filtered = call.empty(logits.sym_sizes(), at::kFloat);
  if (!call.has_values() || batch == 0) return {chosen, filtered};

  const bool draws = method == "multiNomial";
  const bool returns_logits = call.flag("is_need_logits");
  returns_logits ? filtered.fill_(of_logits ? -INFINITY : 0) : mark_unwritten(filtered);
  if (!q.defined()) report_ignored(call, "q", "unless post_sample is 'qSample'");
  const Tensor all_chances = draws ? call.zeros(logits.sym_sizes(), at::kFloat) : Tensor();
  const Tensor all_columns = draws ? call.zeros(logits.sym_sizes(), at::kLong) : Tensor();
  const Integers counts = call.integers("top_k");
  for (std::int64_t i = 0; i < logits.size(0); ++i) {
    const Tensor row = logits[i].to(at::kFloat);
    const std::int64_t k = counts[i] <= smaller(most_k, row.size(0)) ? larger(counts[i], 0) : 0;
    if (counts[i] > most_k && counts[i] < row.size(0)) {
      report_ignored(call, "top_k",
                     c10::str("when it is above ", most_k, ", and keeps all tokens"));
    }
    const float min_p = min_ps.defined() ? min_ps[i].item<float>() : 0;
    auto [chances, columns] = survivors(call, row, {k, top_p[i].item<float>(), min_p, of_logits});
    const std::int64_t count = columns.size(0);
    if (returns_logits) filtered[i].index_copy_(0, columns, row.index_select(0, columns));
    if (draws) {
      all_chances[i].narrow(0, 0, count).copy_(chances);
      all_columns[i].narrow(0, 0, count).copy_(columns);
      continue;
    }
    if (q.defined()) {
      const double epsilon = call.given("eps") ? call.real("eps") : 1e-8;
      chances = chances.div(q[i].narrow(0, 0, count).abs().add_(epsilon));
    }
    chosen[i].copy_(columns.take(chances.argmax()));
  }
  if (draws) {
    const Tensor ranks =
        all_chances.multinomial(1, true, call["generator"].toOptional<at::Generator>());
    chosen.copy_(all_columns.gather(1, ranks).squeeze(1));
  }
  return {chosen, filtered};
}

/// The arguments that npu_advance_step_flashattn updates, which it writes only once all is checked.
struct Batch {
  explicit Batch(const Call& call)
      : tokens(call.integers("input_tokens")),
        positions(call.integers("input_positions", -kMost, kMost)),
        lengths(call.integers("seq_lens", 0, kMost)),
        slots(call.integers("slot_mapping")),
        sampled(call.integers("sampled_token_ids")),
        op(call.op()),
        blocks(call.integers("block_tables", -1, kMost)),
        columns(call.tensor("block_tables").size(1)),
        block_size(call.integer("block_size", 1, kMost)) {}

  std::int64_t slot(std::int64_t row, std::int64_t position) const {
    TORCH_CHECK(position >= 0 && position / block_size < columns, op, ": block_tables must have ",
                "a column for position ", position, ", but got ", columns);
    return blocks[row * columns + position / block_size] * block_size + position % block_size;
  }

  static constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  Integers tokens, positions, lengths, slots, sampled;
  const char* op;
  Integers blocks;
  std::int64_t columns, block_size;
};

/// Upstream's test and document show both oddities: every query reads the table's first row, and
/// the padding is cleared by a single core, with the stride of all.
void advance_by_one(Batch& batch) {
  const std::int64_t queries = std::ssize(batch.sampled);
  for (std::int64_t i = 0; i < queries; ++i) {
    batch.tokens[i] = batch.sampled[i];
    batch.positions[i] = batch.lengths[i]++;
    batch.slots[i] = batch.slot(0, batch.positions[i]) + i * batch.columns * batch.block_size;
    if (const std::int64_t own = batch.slot(i, batch.positions[i]); own != batch.slots[i]) {
      report_argument(batch.op,
                      c10::str("the chip reads only the first row of block_tables, so query ", i,
                               " gets slot ", batch.slots[i], " where its own row gives ", own),
                      "Compute slot_mapping yourself, or number the blocks row by row.");
    }
  }
  for (std::int64_t i = queries; i < std::ssize(batch.tokens); ++i) {
    if ((i - queries) % current_chip().vector_cores == 0) {
      batch.tokens[i] = batch.positions[i] = 0;
      batch.slots[i] = kNoSlot;
    } else if (batch.slots[i] != kNoSlot) {
      report_argument(batch.op,
                      c10::str("the chip does not clear padding row ", i, ", which keeps slot ",
                               batch.slots[i]),
                      "Set slot_mapping to -1 in the padding rows.");
    }
  }
}

void advance_speculatively(const Call& call, Batch& batch, std::int64_t width) {
  const Integers guesses = call.integers("spec_token");
  const Integers accepted = call.integers("accepted_num", 0, Batch::kMost);
  for (std::int64_t row = 0; row < std::ssize(accepted); ++row) {
    const auto sampled = std::span(batch.sampled).subspan(row * width, width);
    const auto end = std::ranges::find(sampled, -1);
    call.require(end != sampled.begin(), "each row of sampled_token_ids must start ",
                 "with a token, but got -1 in row ", row);
    for (std::int64_t j = 0, i = row * width; j < width; ++j, ++i) {
      batch.tokens[i] = j == 0 ? end[-1] : guesses[row * (width - 1) + j - 1];
      batch.positions[i] += accepted[row] + 1;
      batch.lengths[i] = batch.positions[i] + 1;
      batch.slots[i] = batch.slot(row, batch.positions[i]);
    }
  }
}

Results advance_step_flashattn(const Call& call) {
  const bool speculates = call.given("spec_token");
  const std::int64_t sequences = call.integer("num_seqs", 1, Batch::kMost);
  const std::int64_t queries = speculates ? call.integer("num_queries", sequences, sequences)
                                          : call.integer("num_queries", 1, sequences - 1);
  const c10::SymInt width =
      speculates ? call.tensor("spec_token", {at::kLong}, 2).sym_size(1) + 1 : 1;
  call.require(call.given("accepted_num") == speculates,
               "spec_token and accepted_num must be given together, but got only one");
  call.shaped("spec_token", {}, {{sequences, width - 1}});
  call.shaped("accepted_num", {at::kLong}, {{sequences}});
  call.shaped("sampled_token_ids", {at::kLong}, {{queries, width}});
  call.shaped("block_tables", {at::kLong},
              {{sequences, call.tensor("block_tables", {}, 2).sym_size(1)}});
  for (const char* name : {"input_tokens", "input_positions", "seq_lens", "slot_mapping"}) {
    call.shaped(name, {at::kLong}, {{width * sequences}});
  }
  if (!call.has_values()) return {};

  Batch batch(call);
  speculates ? advance_speculatively(call, batch, width.expect_int()) : advance_by_one(batch);
  for (const auto& [name, values] : {std::pair{"input_tokens", &batch.tokens},
                                     {"input_positions", &batch.positions},
                                     {"seq_lens", &batch.lengths},
                                     {"slot_mapping", &batch.slots}}) {
    call.tensor(name).copy_(tensor_of(*values, call.tensor(name)));
  }
  return {};
}

const Operators kNextTokens{
    {.schema = "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
     .run = top_k_top_p},
    {.schema = "npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, "
               "float? eps=1e-8, bool? is_need_logits=False, int? top_k_guess=32, Tensor? "
               "min_ps=None, int? ks_max=1024, bool? input_is_logits=True, str? "
               "post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)",
     .run = top_k_top_p_sample,
     .seeded = true},
    {.schema = "npu_advance_step_flashattn(Tensor(a!) input_tokens, Tensor sampled_token_ids, "
               "Tensor(b!) input_positions, Tensor(c!) seq_lens, Tensor(d!) slot_mapping, Tensor "
               "block_tables, int num_seqs, int num_queries, int block_size, *, Tensor? "
               "spec_token=None, Tensor? accepted_num=None) -> ()",
     .run = advance_step_flashattn},
};

}  // namespace
}  // namespace foothill::npu::next_tokens
