// Attention over chosen blocks of keys: by a mask of blocks, or by NSA's lists of them.

#include <algorithm>

#include "support/integers.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/sparse_attention/selection.h"

namespace foothill::npu::chosen_blocks {
namespace {

using attention::Span;

constexpr std::int64_t kMostBlock = std::numeric_limits<std::int32_t>::max();

/// The arguments that npu_block_sparse_attention and its backward operator share.
class BlockSparse {
 public:
  explicit BlockSparse(const Call& call)
      : call_(call), packed_(call.word("q_input_layout", {"TND", "BNSD"}) == "TND") {
    call.word("kv_input_layout", {packed_ ? "TND" : "BNSD"});
    query = call.tensor("query", kHalves, packed_ ? 3 : 4);
    key = call.tensor("key", {query.scalar_type()}, query.dim());
    const std::int64_t key_heads = call.integer("num_key_value_heads", 1);
    const c10::SymInt width = query.sym_size(-1);
    call.require(width == 128 || (width == 64 && !call.has("d_out")), "a head must be ",
                 "128 wide, or in the forward pass 64, but got ", width);
    TORCH_CHECK(query.sym_size(1) > 0 && query.sym_size(1) % key_heads == 0, call.op(),
                ": num_key_value_heads must divide ", "the ", query.sym_size(1),
                " heads of query, but got ", key_heads);
    call.shaped(
        "key", {},
        {packed_ ? c10::SymDimVector{key.sym_size(0), key_heads, width}
                 : c10::SymDimVector{query.sym_size(0), key_heads, key.sym_size(2), width}});
    value = call.shaped("value", {query.scalar_type()}, {key.sym_sizes()});
    call.tensor("block_sparse_mask", {at::kChar, at::kByte, at::kBool}, 4);
    if (call.given("block_shape") || !call.has("d_out"))
      block_ = call.integers("block_shape", 1, kMostBlock);
    TORCH_CHECK(block_.size() >= 2 && block_[1] % 128 == 0, call.op(), ": block_shape must be a ",
                "number of queries and a multiple of 128 keys, but got ", c10::IntArrayRef(block_));
    const bool has_lengths =
        packed_ || call.given("actual_seq_lengths") || call.given("actual_seq_lengths_kv");
    for (const char* name : {"actual_seq_lengths", "actual_seq_lengths_kv"}) {
      call.require(call.given(name) == has_lengths, name, " must be specified in ",
                   "the layout TND, and whenever the other lengths are, but got none");
    }
  }

  c10::SymDimVector lse_sizes() const {
    c10::SymDimVector sizes(query.sym_sizes());
    sizes.back() = 1;
    return sizes;
  }

  /// To the axes that Selection has, from the layout.
  Tensor viewed(const Tensor& tensor) const {
    return packed_ ? tensor.unsqueeze(0) : tensor.transpose(1, 2);
  }

  Selection selection(const Tensor& out, const Tensor& max, const Tensor& sum) const {
    return {.query = viewed(query),
            .key = viewed(key),
            .value = viewed(value),
            .scale = call_.real("scale_value"),
            .out = viewed(out),
            .max = viewed(max),
            .sum = viewed(sum)};
  }

  void run(const Selection& selection) const {
    const std::vector<Span> queries = sequences("actual_seq_lengths", query);
    const std::vector<Span> keys = sequences("actual_seq_lengths_kv", key);
    attention::check_same_count(call_, "actual_seq_lengths", queries.size(),
                                "actual_seq_lengths_kv", keys.size());
    const Tensor mask = call_.tensor("block_sparse_mask").ne(0);
    const auto blocks = [](const std::vector<Span>& spans, std::int64_t size) {
      return spans.empty() ? 0 : ceil_div(std::ranges::max(spans, {}, &Span::count).count, size);
    };
    const std::int64_t heads = query.size(1);
    const std::int64_t rows = blocks(queries, block_[0]);
    const std::int64_t columns = blocks(keys, block_[1]);
    TORCH_CHECK(mask.size(0) == std::ssize(queries) && mask.size(1) == heads &&
                    mask.size(2) >= rows && mask.size(3) >= columns,
                call_.op(), ": block_sparse_mask must have shape [", queries.size(), ", ", heads,
                ", ", rows, ", ", columns, "], or more blocks, but got ", mask.sizes());
    const auto shows = mask.accessor<const bool, 4>();
    for (std::int64_t i = 0; i < std::ssize(queries); ++i) {
      const std::int64_t first_slot = packed_ ? keys[i].first : i * key.size(2);
      for (std::int64_t head = 0; head < heads; ++head) {
        for (std::int64_t first = 0; first < queries[i].count; first += block_[0]) {
          Part part{packed_ ? 0 : i,
                    {queries[i].first + first, smaller(block_[0], queries[i].count - first)},
                    {head, 1},
                    head / (heads / key.size(1)),
                    {}};
          const auto row = shows[i][head][first / block_[0]];
          for (std::int64_t j = 0; j < keys[i].count; ++j) {
            if (row[j / block_[1]]) part.slots.push_back(first_slot + j);
          }
          selection.run(part);
        }
      }
    }
  }

  Tensor query, key, value;

 private:
  std::vector<Span> sequences(const char* name, const Tensor& tensor) const {
    if (packed_)
      return attention::consecutive_spans(call_, name, call_.integers(name), tensor.size(0));
    return attention::padded_spans(call_, name, tensor.size(0), tensor.size(2));
  }

  const Call& call_;
  bool packed_;
  Integers block_{128, 128};
};

Results block_sparse_attention(const Call& call) {
  const BlockSparse in(call);
  call.require(call.mode("inner_precise", {0, 1}) == 0 || in.query.scalar_type() == at::kHalf,
               "with bfloat16, inner_precise must be 0, but got 1");
  const bool returns_lse =
      call.given("softmax_lse_flag") && call.mode("softmax_lse_flag", {0, 1}) == 1;
  const Tensor out = call.zeros(in.query.sym_sizes(), in.query.scalar_type());
  const Tensor lse = call.zeros(in.lse_sizes(), at::kFloat);
  if (!call.has_values()) return {out, lse};
  const Tensor sum = lse.clone();
  in.run(in.selection(out, lse, sum));
  return {out, returns_lse ? attention::into_log_sum_exp(lse, sum) : mark_unwritten(lse)};
}

/// The sums of a backward pass, rounded into tensors like the inputs.
template <class View>
Results rounded_gradients(const Call& call, const Selection::Gradients& sums, const View& viewed) {
  Results results;
  for (const auto& [name, sum] :
       {std::pair{"query", &sums.query}, {"key", &sums.key}, {"value", &sums.value}}) {
    const Tensor input = call.tensor(name);
    const Tensor gradient = call.empty(input.sym_sizes(), input.scalar_type());
    if (call.has_values()) viewed(gradient).copy_(*sum);
    results.emplace_back(gradient);
  }
  return results;
}

Results block_sparse_attention_backward(const Call& call) {
  const BlockSparse in(call);
  const Tensor dy = call.shaped("d_out", {in.query.scalar_type()}, {in.query.sym_sizes()});
  const Tensor out = call.shaped("attention_out", {in.query.scalar_type()}, {in.query.sym_sizes()});
  const Tensor lse = call.shaped("softmax_lse", {at::kFloat}, {in.lse_sizes()});
  Selection selection;
  if (call.has_values()) {
    Tensor max = lse;
    const Tensor sum = lse.new_ones(lse.sizes());
    const auto is_all_nan = [](const Tensor& x) { return x.isnan().all().item<bool>(); };
    if (is_all_nan(lse) && !is_all_nan(out)) {
      report_argument(call.op(),
                      "softmax_lse was not written, so a chip would give a wrong gradient",
                      "Call npu_block_sparse_attention with softmax_lse_flag=1.");
      max = lse.new_zeros(lse.sizes());
      in.run(in.selection(out.new_empty(out.sizes()), max, sum));
    }
    selection = in.selection(out, max, sum);
    selection.reverse(in.viewed(dy));
    in.run(selection);
  }
  return rounded_gradients(call, selection.gradients,
                           [&](const Tensor& x) { return in.viewed(x); });
}

/// Checks what npu_nsa_select_attention and its gradient share, and gives the result's shape.
c10::SymDimVector check_nsa(const Call& call) {
  const Tensor query = call.tensor("query", kHalves, 3);
  const Tensor value = call.tensor("value", {query.scalar_type()}, 3);
  const c10::SymInt tokens = query.sym_size(0);
  const c10::SymInt width = query.sym_size(2);
  const std::int64_t heads = call.integer("head_num", 1);
  call.shaped("query", {}, {{tokens, heads, width}});
  call.require(value.sym_size(1) > 0 && heads % value.sym_size(1) == 0 && value.sym_size(2) > 0 &&
                   value.sym_size(2) <= width,
               "the heads of value must divide those of query and be no wider, but got shapes ",
               value.sym_sizes(), " and ", query.sym_sizes());
  call.shaped("key", {query.scalar_type()}, {{value.sym_size(0), value.sym_size(1), width}});
  call.shaped("topk_indices", {at::kInt},
              {{tokens, value.sym_size(1), call.integer("select_block_count", 1)}});
  call.integer("select_block_size", 1, kMostBlock);
  return {tokens, heads, value.sym_size(2)};
}

Selection nsa_selection(const Call& call, const Tensor& out, const Tensor& max, const Tensor& sum) {
  return {.query = call.tensor("query").unsqueeze(0),
          .key = call.tensor("key").unsqueeze(0),
          .value = call.tensor("value").unsqueeze(0),
          .scale = call.real("scale_value"),
          .out = out.unsqueeze(0),
          .max = max.narrow(2, 0, 1).unsqueeze(0),
          .sum = sum.narrow(2, 0, 1).unsqueeze(0)};
}

void run_nsa(const Call& call, const Selection& selection) {
  const auto sequences = [&](const char* name, const Tensor& tensor) {
    return attention::packed_spans(call, name, call.integers(name), tensor.size(1), false);
  };
  const std::vector<Span> queries = sequences("actual_seq_qlen", selection.query);
  const std::vector<Span> keys = sequences("actual_seq_kvlen", selection.key);
  attention::check_same_count(call, "actual_seq_qlen", queries.size(), "actual_seq_kvlen",
                              keys.size());
  const std::int64_t size = call.integer("select_block_size");
  const std::int64_t key_heads = selection.key.size(2);
  const std::int64_t group = selection.query.size(2) / key_heads;
  const Tensor indices = call.tensor("topk_indices");
  for (std::size_t i = 0; i < keys.size(); ++i) {
    for (std::int64_t token = queries[i].first; token < queries[i].first + queries[i].count;
         ++token) {
      for (std::int64_t head = 0; head < key_heads; ++head) {
        Integers slots = chosen_tokens(call, "topk_indices", indices[token][head], size,
                                       keys[i].count, keys[i].count);
        for (std::int64_t& slot : slots) slot += keys[i].first;
        selection.run({0, {token, 1}, {head * group, group}, head, std::move(slots)});
      }
    }
  }
}

Results nsa_select_attention(const Call& call) {
  const c10::SymDimVector sizes = check_nsa(call);
  const Tensor out = call.zeros(sizes, call.tensor("query").scalar_type());
  const Tensor max = call.empty({sizes[0], sizes[1], 1}, at::kFloat).fill_(-INFINITY);
  const Tensor sum = call.zeros(max.sym_sizes(), at::kFloat);
  if (call.has_values()) run_nsa(call, nsa_selection(call, out, max, sum));
  return {out, max.repeat({1, 1, attention::kRepeats}), sum.repeat({1, 1, attention::kRepeats})};
}

Results nsa_select_attention_grad(const Call& call) {
  const c10::SymDimVector sizes = check_nsa(call);
  const c10::ScalarType dtype = call.tensor("query").scalar_type();
  const Tensor dy = call.shaped("grad", {dtype}, {sizes});
  const Tensor out = call.shaped("attention_out", {dtype}, {sizes});
  const Tensor max =
      call.shaped("softmax_max", {at::kFloat}, {{sizes[0], sizes[1], attention::kRepeats}});
  const Tensor sum = call.shaped("softmax_sum", {at::kFloat}, {max.sym_sizes()});
  Selection selection;
  if (call.has_values()) {
    selection = nsa_selection(call, out, max, sum);
    selection.reverse(dy.unsqueeze(0));
    run_nsa(call, selection);
  }
  return rounded_gradients(call, selection.gradients,
                           [](const Tensor& x) { return x.unsqueeze(0); });
}

const Operators kChosenBlocks{
    {.schema = "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor "
               "block_sparse_mask, int[] block_shape, *, str q_input_layout='TND', str "
               "kv_input_layout='TND', int num_key_value_heads=1, float scale_value=0.0, int "
               "inner_precise=1, int[]? actual_seq_lengths=None, int[]? "
               "actual_seq_lengths_kv=None, int? softmax_lse_flag=0) -> (Tensor, Tensor)",
     .run = block_sparse_attention,
     .gradient = Backward{"npu_block_sparse_attention_backward", "query, key, value",
                          "d_out=grad, attention_out=result0, softmax_lse=result1"},
     .tuned = true},
    {.schema = "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor "
               "value, Tensor attention_out, Tensor softmax_lse, Tensor block_sparse_mask, int[]? "
               "block_shape, int[]? actual_seq_lengths, int[]? actual_seq_lengths_kv, str "
               "q_input_layout, str kv_input_layout, int num_key_value_heads, float scale_value) "
               "-> (Tensor, Tensor, Tensor)",
     .run = block_sparse_attention_backward,
     .tuned = true},
    {.schema = "npu_nsa_select_attention(Tensor query, Tensor key, Tensor value, Tensor "
               "topk_indices, float scale_value, int head_num, int select_block_size, int "
               "select_block_count, *, Tensor? atten_mask=None, int[]? actual_seq_qlen=None, "
               "int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)",
     .run = nsa_select_attention,
     .gradient =
         Backward{"npu_nsa_select_attention_grad", "query, key, value",
                  "grad=grad, attention_out=result0, softmax_max=result1, softmax_sum=result2"},
     .tuned = true,
     .lacks = "atten_mask"},
    {.schema = "npu_nsa_select_attention_grad(Tensor grad, Tensor query, Tensor key, Tensor value, "
               "Tensor attention_out, Tensor softmax_max, Tensor softmax_sum, Tensor topk_indices, "
               "float scale_value, int head_num, int select_block_size, int select_block_count, *, "
               "Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? "
               "actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)",
     .run = nsa_select_attention_grad,
     .tuned = true,
     .lacks = "atten_mask"},
};

}  // namespace
}  // namespace foothill::npu::chosen_blocks
