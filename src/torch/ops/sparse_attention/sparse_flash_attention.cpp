// DeepSeek's sparse attention: an indexer chooses keys for each query, which then attends to those.

#include <algorithm>
#include <optional>

#include "support/integers.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/float32_matmul.h"
#include "torch/ops/sparse_attention/selection.h"

namespace foothill::npu::indexed_attention {
namespace {

using attention::Span;

/// What an operator calls the arguments that describe its sequences.
struct Names {
  const char* query_layout;
  const char* key_layout;
  const char* query_lengths;
  const char* key_lengths;
};
constexpr Names kOfIndexer{"layout_query", "layout_key", "actual_seq_lengths_query",
                           "actual_seq_lengths_key"};
constexpr Names kOfAttention{"layout_query", "layout_kv", "actual_seq_lengths_query",
                             "actual_seq_lengths_kv"};
constexpr Names kOfIndexerGradient{"layout", "layout", "actual_seq_lengths_query",
                                   "actual_seq_lengths_key"};
constexpr Names kOfGradient{"layout", "layout", "actual_seq_qlen", "actual_seq_kvlen"};

/// A query and a key of one head, in one of the layouts BSND, TND and PA_BSND.
struct Operands {
  Operands(const Call& call, const Names& names, Dtypes dtypes, std::int64_t width) {
    const std::string_view layout = call.word(names.query_layout, {"BSND", "TND"});
    packed = layout == "TND";
    paged = call.word(names.key_layout, {layout, "PA_BSND"}) == "PA_BSND";
    // For None, upstream's two gradients take different modes.
    causal = call.given("sparse_mode") ? call.mode("sparse_mode", {0, 3}) == 3
                                       : &names != &kOfIndexerGradient;
    for (const char* name : {"pre_tokens", "next_tokens"}) {
      if (call.given(name)) call.mode(name, {Call::kUnbounded});
    }
    query = call.tensor("query", dtypes, packed ? 3 : 4);
    key = call.tensor("key", {query.scalar_type()}, packed && !paged ? 3 : 4);
    call.check_not_empty("query", query);
    call.check_not_empty("key", key);
    call.shaped("query", {}, {per_query({query.sym_size(-2), width})});
    call.shaped("key", {}, {per_key({1, width})});
    if (!packed && !paged) call.shaped("key", {}, {{query.sym_size(0), key.sym_size(1), 1, width}});
    TORCH_CHECK(!paged || (key.sym_size(1) % 16 == 0 && key.sym_size(1) <= 1024), call.op(),
                ": a block of key must hold a multiple of 16 tokens up to 1024, but got ",
                key.sym_size(1));
    call.require(call.given("block_table") == paged,
                 "block_table goes with the layout PA_BSND, but got only one of them");
    if (packed) call.needed(names.query_lengths);
    if (packed || paged) call.needed(names.key_lengths);
    call.tensor(names.query_lengths, {at::kInt}, 1);
    call.tensor(names.key_lengths, {at::kInt}, 1);
  }

  /// The shape of a tensor that has `row` for each token.
  static c10::SymDimVector per_token(const Tensor& tensor, c10::SymIntArrayRef row) {
    c10::SymDimVector sizes(tensor.sym_sizes().slice(0, tensor.dim() - 2));
    sizes.append(row.begin(), row.end());
    return sizes;
  }
  c10::SymDimVector per_query(c10::SymIntArrayRef row) const { return per_token(query, row); }
  c10::SymDimVector per_key(c10::SymIntArrayRef row) const { return per_token(key, row); }

  Tensor query, key;
  bool packed, paged, causal;
};

/// Gives a packed tensor a batch of one.
Tensor batched(const Tensor& tensor) {
  return tensor.defined() && tensor.dim() == 3 ? tensor.unsqueeze(0) : tensor;
}

/// Where the tokens of each sequence lie, in batched tensors.
class Sequences {
 public:
  Sequences(const Call& call, const Names& names, const Operands& in) : in_(in) {
    const auto spans = [&](const char* name, const Tensor& tensor) {
      if (!in.packed) return attention::padded_spans(call, name, tensor.size(0), tensor.size(1));
      return attention::packed_spans(call, name, call.integers(name), tensor.size(0), true);
    };
    queries = spans(names.query_lengths, in.query);
    if (in.paged) table_.emplace(call, "block_table", in.key, std::ssize(queries));
    keys = table_ ? attention::padded_spans(call, names.key_lengths, std::ssize(queries),
                                            table_->capacity())
                  : spans(names.key_lengths, in.key);
    attention::check_same_count(call, names.query_lengths, queries.size(), names.key_lengths,
                                keys.size());
  }

  std::int64_t batch(std::int64_t sequence) const { return in_.packed ? 0 : sequence; }
  /// How many keys a sequence's query may see.
  std::int64_t visible(std::int64_t sequence, std::int64_t query) const {
    return in_.causal ? larger(0, keys[sequence].count - queries[sequence].count + query + 1)
                      : keys[sequence].count;
  }
  std::int64_t slot(std::int64_t sequence, std::int64_t key) const {
    if (table_) return table_->slot(sequence, key);
    return key + (in_.packed ? keys[sequence].first : sequence * in_.key.size(1));
  }

  std::vector<Span> queries, keys;

 private:
  const Operands& in_;
  std::optional<BlockTable> table_;
};

Tensor indexer_weights(const Call& call, const Operands& in) {
  const c10::SymInt heads = in.query.sym_size(-2);
  call.require(heads <= 64, "query must have at most 64 heads, but got ", heads);
  if (!in.query.is_floating_point())
    return call.shaped("weights", kHalves, {in.per_query({heads})});
  return call.shaped("weights", {in.query.scalar_type(), at::kFloat}, {in.per_query({heads})});
}

/// Serves the quantised form too.
Results lightning_indexer(const Call& call) {
  constexpr std::int64_t kScoresAtOnce = std::int64_t{1} << 21;
  const bool quantized = call.has("query_dequant_scale");
  const Operands in = quantized ? Operands(call, kOfIndexer, {at::kChar}, 128)
                                : Operands(call, kOfIndexer, kHalves, 128);
  const c10::SymInt heads = in.query.sym_size(-2);
  const std::int64_t count = call.integer("sparse_count", 1, quantized ? 2048 : 8192);
  call.require(count <= 2048 || count % 1024 == 0,
               "a sparse_count above 2048 must be a multiple of 1024, but got ", count);
  const Tensor weights = indexer_weights(call, in);
  Tensor query_scale, key_scale;
  if (quantized) {
    for (const char* name : {"query_quant_mode", "key_quant_mode"}) call.mode(name, {0});
    query_scale =
        call.shaped("query_dequant_scale", {at::kHalf, at::kFloat}, {in.per_query({heads})});
    key_scale = call.shaped("key_dequant_scale", {at::kHalf, at::kFloat}, {in.per_key({1})});
  }
  const bool returns_values = !quantized && call.flag("return_value");
  const Tensor indices = call.empty(in.per_query({1, count}), at::kInt);
  const Tensor values = call.empty(returns_values ? indices.sym_sizes() : c10::SymIntArrayRef{0},
                                   in.query.scalar_type());
  Results results = quantized ? Results{indices} : Results{indices, values};
  if (!call.has_values()) return results;

  indices.fill_(-1);
  if (returns_values) values.fill_(-INFINITY);
  const Sequences sequences(call, kOfIndexer, in);
  for (std::int64_t i = 0; i < std::ssize(sequences.queries); ++i) {
    const Span queries = sequences.queries[i];
    Integers slots;
    for (std::int64_t j = 0; j < sequences.keys[i].count; ++j)
      slots.push_back(sequences.slot(i, j));
    if (slots.empty()) continue;
    const Tensor keys = load_rows(batched(in.key), slots).squeeze(1);
    const Tensor key_scales =
        quantized ? load_rows(batched(key_scale.unsqueeze(-1)), slots).flatten() : Tensor();
    const std::int64_t step = larger(1, kScoresAtOnce / (keys.size(0) * in.query.size(-2)));
    for (std::int64_t first = 0; first < queries.count; first += step) {
      const std::int64_t rows = smaller(step, queries.count - first);
      const auto of_rows = [&](const Tensor& tensor) {
        return batched(tensor)[sequences.batch(i)].narrow(0, queries.first + first, rows);
      };
      const Tensor dots = float32_matmul(of_rows(in.query), keys.t());
      if (quantized) dots.mul_(of_rows(query_scale.unsqueeze(-1))).mul_(key_scales);
      const Tensor scores = dots.relu_().mul_(of_rows(weights.unsqueeze(-1))).sum(1);
      for (std::int64_t row = 0; row < rows; ++row) {
        const auto [best, order] = scores[row]
                                       .narrow(0, 0, sequences.visible(i, first + row))
                                       .sort(/*stable=*/true, 0, /*descending=*/true);
        const std::int64_t found = smaller(count, best.size(0));
        of_rows(indices)[row][0].narrow(0, 0, found).copy_(order.narrow(0, 0, found));
        if (returns_values)
          of_rows(values)[row][0].narrow(0, 0, found).copy_(best.narrow(0, 0, found));
      }
    }
  }
  return results;
}

Results lightning_indexer_grad(const Call& call) {
  const Operands in(call, kOfIndexerGradient, kHalves, 128);
  const Tensor weights = indexer_weights(call, in);
  call.tensor("dy", {}, 1, 4);
  const c10::SymInt count = call.tensor("dy").sym_size(-1);
  const auto per_choice = [&](const char* name, Dtypes dtypes) {
    return call.shaped(name, dtypes, {in.per_query({1, count}), in.per_query({count})})
        .reshape_symint(in.per_query({1, count}));
  };
  const Tensor dy = per_choice("dy", {in.query.scalar_type()});
  const Tensor indices = per_choice("sparse_indices", {at::kInt});
  const Tensor dq = call.zeros(in.query.sym_sizes(), in.query.scalar_type());
  const Tensor dk = call.zeros(in.key.sym_sizes(), at::kFloat);
  const Tensor dw = call.zeros(weights.sym_sizes(), weights.scalar_type());
  if (!call.has_values()) return {dq, dk.to(dq.scalar_type()), dw};

  const Sequences sequences(call, kOfIndexerGradient, in);
  for (std::int64_t i = 0; i < std::ssize(sequences.queries); ++i) {
    for (std::int64_t j = 0; j < sequences.queries[i].count; ++j) {
      const auto row = [&](const Tensor& tensor) {
        return batched(tensor)[sequences.batch(i)][sequences.queries[i].first + j];
      };
      const std::int64_t visible = sequences.visible(i, j);
      Integers slots =
          chosen_tokens(call, "sparse_indices", row(indices), 1, sequences.keys[i].count, visible);
      for (std::int64_t& slot : slots) slot = sequences.slot(i, slot);
      const Tensor counts = row(indices).ge(0).logical_and_(row(indices).lt(visible));
      const Tensor of_scores = row(dy).masked_select(counts).to(at::kFloat);
      const Tensor q = row(in.query).to(at::kFloat);
      const Tensor k = load_rows(batched(in.key), slots).squeeze(1).to(at::kFloat);
      const Tensor dots = q.mm(k.t()).relu_();
      const Tensor of_dots = row(weights.unsqueeze(-1)).mul(of_scores).mul_(dots.gt(0));
      row(dq).copy_(of_dots.mm(k));
      dk.flatten(0, -2).index_add_(0, tensor_of(slots, dk), of_dots.t().mm(q));
      row(dw.unsqueeze(-1)).copy_(dots.mm(of_scores.unsqueeze(1)));
    }
  }
  return {dq, dk.to(dq.scalar_type()), dw};
}

/// The arguments that npu_sparse_flash_attention and its gradient share.
class SparseAttention {
 public:
  SparseAttention(const Call& call, const Names& names)
      : in(call, names, kHalves, kLatentWidth),
        call_(call),
        names_(names),
        block_size_(call.mode("sparse_block_size", {1, 2, 4, 8, 16, 32, 64, 128})) {
    const c10::ScalarType dtype = in.query.scalar_type();
    const std::int64_t heads = in.query.sym_size(-2).guard_int(__FILE__, __LINE__);
    const bool any_heads = is_chip(Generation::k950);
    call.require(heads <= 128 && (any_heads || 128 % heads == 0), "the heads of query must ",
                 any_heads ? "be at most" : "divide", " 128, but got ", heads);
    call.require(call.given("query_rope") == call.given("key_rope"),
                 "query_rope and key_rope must be given together, but got only one");
    if (call.given("attention_mode")) call.mode("attention_mode", {0, 2});
    call.shaped("value", {dtype}, {in.key.sym_sizes()});
    call.shaped("query_rope", {dtype}, {in.per_query({heads, attention::kRopeWidth})});
    call.shaped("key_rope", {dtype}, {in.per_key({1, attention::kRopeWidth})});
    const Tensor indices = call.tensor("sparse_indices", {at::kInt}, in.query.dim());
    call.shaped("sparse_indices", {}, {in.per_query({1, indices.sym_size(-1)})});
    call.check_not_empty("sparse_indices", indices);
  }

  /// The axis of the one key head comes before that of the tokens.
  c10::SymDimVector statistics_sizes() const {
    c10::SymDimVector sizes = in.per_query({in.query.sym_size(-2)});
    sizes.insert(sizes.end() - 2, 1);
    return sizes;
  }

  Selection selection(const Tensor& out, const Tensor& max, const Tensor& sum) const {
    const auto of = [&](const char* name) { return batched(call_.tensor(name)); };
    const auto column = [](const Tensor& statistics) {
      return batched(statistics.squeeze(-3).unsqueeze(-1));
    };
    return {.query = of("query"),
            .key = of("key"),
            .value = of("value"),
            .scale = call_.real("scale_value"),
            .query_rope = of("query_rope"),
            .key_rope = of("key_rope"),
            .sinks = call_.given("sinks") ? call_.tensor("sinks").contiguous() : Tensor(),
            .out = batched(out),
            .max = column(max),
            .sum = column(sum)};
  }

  void run(const Selection& selection) const {
    const Sequences sequences(call_, names_, in);
    const Tensor indices = batched(call_.tensor("sparse_indices"));
    for (std::int64_t i = 0; i < std::ssize(sequences.queries); ++i) {
      for (std::int64_t j = 0; j < sequences.queries[i].count; ++j) {
        const std::int64_t batch = sequences.batch(i);
        const std::int64_t token = sequences.queries[i].first + j;
        Integers slots = chosen_tokens(call_, "sparse_indices", indices[batch][token], block_size_,
                                       sequences.keys[i].count, sequences.visible(i, j));
        for (std::int64_t& slot : slots) slot = sequences.slot(i, slot);
        selection.run({batch, {token, 1}, {0, in.query.size(-2)}, 0, std::move(slots)});
      }
    }
  }

  Operands in;

 private:
  const Call& call_;
  const Names& names_;
  std::int64_t block_size_;
};

Results sparse_flash_attention(const Call& call) {
  const SparseAttention sparse(call, kOfAttention);
  const Tensor& query = sparse.in.query;
  if (call.shaped("sinks", {at::kFloat}, {{query.sym_size(-2)}}).defined())
    call.require_chip(Chips::kOnly950, "sinks");
  const Tensor out = call.zeros(query.sym_sizes(), query.scalar_type());
  const Tensor max = call.empty(sparse.statistics_sizes(), at::kFloat).fill_(-INFINITY);
  const Tensor sum = call.zeros(max.sym_sizes(), at::kFloat);
  if (call.has_values()) sparse.run(sparse.selection(out, max, sum));
  if (call.flag("return_softmax_lse")) return {out, max, sum};
  return {out, call.empty({0}, at::kFloat), call.empty({0}, at::kFloat)};
}

Results sparse_flash_attention_grad(const Call& call) {
  const SparseAttention sparse(call, kOfGradient);
  const Tensor& query = sparse.in.query;
  const Tensor dy = call.shaped("d_out", {query.scalar_type()}, {query.sym_sizes()});
  const Tensor out = call.shaped("out", {query.scalar_type()}, {query.sym_sizes()});
  call.require(call.tensor("softmax_max").sym_numel() > 0, "softmax_max is empty. ",
               "Call the forward operator with return_softmax_lse=True");
  const Tensor max = call.shaped("softmax_max", {at::kFloat}, {sparse.statistics_sizes()});
  const Tensor sum = call.shaped("softmax_sum", {at::kFloat}, {max.sym_sizes()});
  Selection selection;
  if (call.has_values()) {
    selection = sparse.selection(out, max, sum);
    selection.reverse(batched(dy));
    sparse.run(selection);
  }
  const auto rounded = [&](const char* name, const Tensor& sums, std::int64_t first) {
    if (!call.given(name)) return call.empty({0}, query.scalar_type());
    Tensor gradient = call.empty(call.tensor(name).sym_sizes(), query.scalar_type());
    if (call.has_values()) batched(gradient).copy_(sums.narrow(3, first, gradient.size(-1)));
    return gradient;
  };
  const Selection::Gradients& sums = selection.gradients;
  return {rounded("query", sums.query, 0), rounded("key", sums.key, 0),
          rounded("value", sums.value, 0), rounded("query_rope", sums.query, kLatentWidth),
          rounded("key_rope", sums.key, kLatentWidth)};
}

void refuse_pages(const Call& call, const Results& /*results*/, BackwardCall& backward) {
  if (call.given("block_table")) backward.refuse("there is no gradient with a block_table");
}

const Operators kIndexed{
    {.schema = "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, Tensor? "
               "actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? "
               "block_table=None, str layout_query=\"BSND\", str layout_key=\"BSND\", int "
               "sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int "
               "next_tokens=9223372036854775807, bool return_value=False) -> (Tensor, Tensor)",
     .run = lightning_indexer,
     .gradient = Backward{"npu_lightning_indexer_grad", "query, key, weights",
                          "dy=grad1, sparse_indices=result0, layout=layout_query", refuse_pages}},
    {.schema = "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor "
               "sparse_indices, Tensor weights, Tensor? actual_seq_lengths_query=None, Tensor? "
               "actual_seq_lengths_key=None, str? layout=\"BSND\", int? sparse_mode=3, int? "
               "pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, "
               "Tensor, Tensor)",
     .run = lightning_indexer_grad},
    {.schema =
         "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor "
         "query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode, "
         "*, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? "
         "block_table=None, str layout_query=\"BSND\", str layout_key=\"BSND\", int "
         "sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int "
         "next_tokens=9223372036854775807, int? query_dtype=None, int? key_dtype=None) -> Tensor",
     .run = lightning_indexer,
     .lacks = "query_dtype, key_dtype"},
    {.schema = "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor "
               "sparse_indices, float scale_value, *, Tensor? block_table=None, Tensor? "
               "actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, Tensor? "
               "query_rope=None, Tensor? key_rope=None, int sparse_block_size=1, str "
               "layout_query=\"BSND\", str layout_kv=\"BSND\", int sparse_mode=3, int "
               "pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int "
               "attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None) -> (Tensor, "
               "Tensor, Tensor)",
     .run = sparse_flash_attention,
     .gradient =
         Backward{
             "npu_sparse_flash_attention_grad", "query, key, value, query_rope, key_rope",
             "d_out=grad, out=result0, softmax_max=result1, softmax_sum=result2, "
             "layout=layout_query, "
             "actual_seq_qlen=actual_seq_lengths_query, actual_seq_kvlen=actual_seq_lengths_kv",
             refuse_pages},
     .tuned = true},
    {.schema = "npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor value, Tensor "
               "sparse_indices, Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, "
               "float scale_value, int sparse_block_size, Tensor? query_rope=None, Tensor? "
               "key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, str? "
               "layout=\"BSND\", int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? "
               "next_tokens=9223372036854775807, int? attention_mode=0) -> (Tensor, Tensor, "
               "Tensor, Tensor, Tensor)",
     .run = sparse_flash_attention_grad,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::indexed_attention
