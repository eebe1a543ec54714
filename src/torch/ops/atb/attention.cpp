// The attention operators of the ATB library. Sequences are packed along one axis, their lengths
// are on the host, and keys are packed too or lie in a paged cache.

#include <ATen/ops/stack.h>

#include <algorithm>

#include "support/integers.h"
#include "torch/ops/attention/attention_update.h"
#include "torch/ops/attention/masks.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/atb_outputs.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::atb_attention {
namespace {

using attention::Grid;
using attention::Item;
using attention::Problem;
using attention::Span;

constexpr std::int64_t kMostHeads = 1024;
constexpr std::int64_t kMostWidth = 576;

/// Tensors (tokens, heads, width), or for a cache (blocks, tokens, heads, width).
struct Operands {
  Tensor query, key, value, query_rope = {}, key_rope = {};
};

/// The rows of all heads may also lie side by side.
Tensor by_head(const Call& call, const char* name, Dtypes dtypes, std::int64_t heads) {
  call.tensor(name, {}, 2, 3);
  Tensor tensor = call.tensor(name, dtypes);
  const bool fits =
      tensor.dim() == 3 ? tensor.sym_size(1) == heads : tensor.sym_size(1) % heads == 0;
  call.require(fits, name, " must have ", heads, " heads, but got shape ", tensor.sym_sizes());
  if (tensor.dim() == 3) return tensor;
  return tensor.unflatten_symint(1, {heads, tensor.sym_size(1) / heads});
}

/// The numbers of query heads and key heads. No key heads stands for as many as query heads.
std::pair<std::int64_t, std::int64_t> heads_of(const Call& call, const char* of_query = "num_heads",
                                               const char* of_key = "num_kv_heads") {
  const std::int64_t heads = call.integer(of_query, 1, kMostHeads);
  const std::int64_t given = call.integer(of_key, 0, heads);
  call.require(given == 0 || heads % given == 0, of_key, " must divide ", of_query, ", ", heads,
               ", but got ", given);
  return {heads, given == 0 ? heads : given};
}

Tensor cache_of(const Call& call, const char* name, c10::ScalarType dtype, std::int64_t heads) {
  Tensor cache = call.tensor(name, {dtype}, 4);
  call.require(cache.sym_size(2) == heads && cache.sym_size(1) > 0 && cache.sym_size(1) % 16 == 0,
               name, " must have shape [blocks, a multiple of 16, ", heads, ", width], but got ",
               cache.sym_sizes());
  return cache;
}

/// Checks that `tensor` has a row of `width` elements for each row of `other`.
void check_rows(const Call& call, const char* name, const Tensor& tensor, const Tensor& other,
                const c10::SymInt& width) {
  c10::SymDimVector sizes(other.sym_sizes());
  sizes.back() = width;
  call.check_shape(name, tensor, {sizes});
}

Operands checked(const Call& call, const char* key, Operands in) {
  const c10::SymInt width = in.query.sym_size(-1);
  const c10::SymInt value_width = in.value.sym_size(-1);
  call.require(value_width >= 1 && value_width <= width && width <= kMostWidth,
               "a head of the query must be at most ", kMostWidth, " wide, and one of the value ",
               "1 to as wide as that, but got ", width, " and ", value_width);
  check_rows(call, key, in.key, in.value, width);
  return in;
}

Operands paged_operands(const Call& call, Dtypes dtypes = kHalves,
                        std::optional<c10::ScalarType> cache_dtype = {}) {
  const auto [heads, key_heads] = heads_of(call);
  const Tensor query = by_head(call, "query", dtypes, heads);
  const c10::ScalarType dtype = cache_dtype.value_or(query.scalar_type());
  const Tensor key = cache_of(call, "key_cache", dtype, key_heads);
  call.tensor("block_table", {at::kInt}, 2);
  if (call.has("value_cache")) {
    return checked(call, "key_cache",
                   {query, key, cache_of(call, "value_cache", dtype, key_heads)});
  }
  const std::int64_t width =
      call.integer("mla_vheadsize", 1, key.sym_size(3).guard_int(__FILE__, __LINE__));
  return checked(call, "key_cache", {query, key, key.narrow(3, 0, width)});
}

Operands packed_operands(const Call& call) {
  const auto [heads, key_heads] = heads_of(call);
  const Tensor query = by_head(call, "query", kHalves, heads);
  return checked(call, "key",
                 {query, by_head(call, "key", {query.scalar_type()}, key_heads),
                  by_head(call, "value", {query.scalar_type()}, key_heads)});
}

Tensor checked_out(const Call& call, const char* name, const Operands& in, Dtypes dtypes) {
  const c10::SymInt tokens = in.query.sym_size(0);
  const c10::SymInt heads = in.query.sym_size(1);
  const c10::SymInt width = in.value.sym_size(-1);
  return call.shaped(name, dtypes, {{tokens, heads, width}, {tokens, heads * width}});
}

Integers lengths_of(const Call& call, const char* name) {
  call.require(call.given(name) || call[name].isList(), name, " must be a tensor, but got None");
  return call.integers(name, 0, std::numeric_limits<std::int32_t>::max());
}

/// One call on real tensors.
class Attend {
 public:
  Attend(const Call& call, const Operands& in, const char* scale = "scale_value")
      : problem({.heads = in.query.size(1), .width = in.query.size(2)},
                {.heads = in.value.size(-2), .width = in.value.size(-1)}, in.query.scalar_type(),
                call.real(scale)),
        call_(call),
        in_(in) {
    const char* const layout = in.key.dim() == 4 ? "PSND" : "TND";
    problem.packed = true;
    problem.query = Grid(in.query, "TND");
    problem.query_rope = Grid(in.query_rope, "TND");
    problem.key = Grid(in.key, layout);
    problem.value = Grid(in.value, layout);
    problem.key_rope = Grid(in.key_rope, layout);
    problem.attention.cache_dtype = kernel_dtype(in.key.scalar_type());
    if (in.key_rope.defined()) problem.attention.rope_width = attention::kRopeWidth;
  }

  void add_packed(const char* name, const Integers& query_lengths, const Integers& key_lengths) {
    const std::vector<Span> queries =
        attention::consecutive_spans(call_, name, query_lengths, in_.query.size(0));
    const std::vector<Span> keys =
        attention::consecutive_spans(call_, name, key_lengths, in_.key.size(0));
    for (std::size_t i = 0; i < keys.size(); ++i) problem.add_item(queries[i], keys[i]);
  }

  /// Without lengths of the queries, each sequence has one.
  void add_paged(const char* table_name, const char* query_lengths = nullptr) {
    const Integers keys = lengths_of(call_, "context_lens");
    const char* const name =
        query_lengths != nullptr ? query_lengths : "the number of context_lens";
    const std::vector<Span> queries = attention::consecutive_spans(
        call_, name, query_lengths != nullptr ? lengths_of(call_, name) : Integers(keys.size(), 1),
        in_.query.size(0));
    attention::check_same_count(call_, name, queries.size(), "context_lens", keys.size());
    const BlockTable table(call_, table_name, in_.key, std::ssize(keys));
    problem.attention.page_size = in_.key.size(1);
    for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
      const std::int64_t first_page = std::ssize(problem.pages);
      for (std::int64_t j = 0; j < ceil_div(keys[i], in_.key.size(1)); ++j) {
        problem.pages.push_back(static_cast<std::int32_t>(table.page(i, j)));
      }
      problem.add_item(queries[i], {0, keys[i]});
      problem.items.back().first_page = first_page;
    }
  }

  /// The mask is a fixed triangle that stands for any lengths. The queries are the last keys.
  void make_causal() {
    const Tensor mask = call_.tensor("mask", kHalves, 2);
    TORCH_CHECK(mask.size(0) >= 2 && attention::is_causal_triangle(mask), call_.op(),
                ": mask must be a square that is 0 on and below its diagonal and ",
                "nowhere else, but got another pattern, of shape ", mask.sizes());
    for (Item& item : problem.items) item.band.end = item.keys.count - item.queries.count + 1;
  }

  /// The chip leaves rows that belong to no sequence unwritten. Fills `lse`, (tokens, heads), if it
  /// is defined.
  Tensor run(c10::ScalarType dtype, const Tensor& lse = {}) {
    Tensor out = call_.empty({in_.query.size(0), in_.query.size(1), in_.value.size(-1)}, dtype);
    const Tensor sum = lse.defined() ? lse.new_zeros(lse.sizes()) : lse;
    problem.out = Grid(out, "TND");
    problem.attention.out_dtype = kernel_dtype(dtype);
    problem.max = Grid(lse.defined() ? lse.zero_() : lse, "TN");
    problem.sum = Grid(sum, "TN");
    problem.forward();
    if (lse.defined()) attention::into_log_sum_exp(lse, sum);
    const Span last = problem.items.empty() ? Span{} : problem.items.back().queries;
    if (const std::int64_t end = last.first + last.count; end < out.size(0)) {
      mark_unwritten(out.slice(0, end));
      if (lse.defined()) mark_unwritten(lse.slice(0, end));
    }
    return out;
  }

  void write(const Tensor& out) { out.copy_(run(out.scalar_type()).view(out.sizes())); }

  Problem problem;

 private:
  const Call& call_;
  Operands in_;
};

/// Checks the call, then attends if it has values. `describe` adds the sequences and the mask.
template <class Describe>
Results attend(const Call& call, const Operands& in, const Describe& describe) {
  const Tensor out = checked_out(call, "out", in, {in.query.scalar_type()});
  check_atb_output(call, "out");
  if (!call.has_values()) return {};
  Attend attention(call, in);
  describe(attention);
  attention.write(out);
  return {};
}

Results paged_attention(const Call& call) {
  return attend(call, paged_operands(call), [](Attend& it) { it.add_paged("block_table"); });
}

/// Our kernels need none.
Results workspace(const Call& call) {
  paged_operands(call);
  return {call.empty({0}, at::kByte)};
}

/// The mask has a row for each query, which is added to its scores.
Results splitfuse(const Call& call) {
  const Operands in = paged_operands(call);
  const Tensor mask = call.tensor("mask", {in.query.scalar_type()}, 2);
  return attend(call, in, [&](Attend& it) {
    it.add_paged("block_table", "seq_len");
    if (it.problem.items.empty()) return;
    const Span last = it.problem.items.back().queries;
    const std::int64_t keys = it.problem.longest(&Item::keys);
    TORCH_CHECK(mask.size(0) >= last.first + last.count && mask.size(1) >= keys, call.op(),
                ": mask must cover ", last.first + last.count, " queries and ", keys,
                " keys, but got shape ", mask.sizes());
    it.problem.packed = false;
    it.problem.bias = Grid(mask, "SD");
  });
}

Results causal_paged(const Call& call) {
  if (call.given("mask_type")) call.mode("mask_type", {5});
  return attend(call, paged_operands(call), [](Attend& it) {
    it.add_paged("block_table", "seq_len");
    it.make_causal();
  });
}

Results paged_attention_quant(const Call& call) {
  constexpr std::int64_t kIntegerCache = 1;
  constexpr std::int64_t kIntegerQuery = 3;
  constexpr std::int64_t kAclHalf = 1;
  constexpr std::int64_t kAclBFloat16 = 27;
  const bool int8_query = call.mode("quant_type", {kIntegerCache, kIntegerQuery}) == kIntegerQuery;
  Operands in =
      int8_query ? paged_operands(call, {at::kChar}) : paged_operands(call, kHalves, at::kChar);
  c10::ScalarType dtype = in.query.scalar_type();
  if (int8_query) {
    dtype =
        call.mode("outdata_type", {kAclHalf, kAclBFloat16}) == kAclHalf ? at::kHalf : at::kBFloat16;
  }
  const Tensor out = checked_out(call, "out", in, {dtype});
  check_atb_output(call, "out");
  // A column for each query head, or a row for each key head.
  const auto scales = [&](const char* name, const Tensor& cache) {
    const c10::SymInt heads = int8_query ? in.query.sym_size(1) : cache.sym_size(2);
    const c10::SymInt width = int8_query ? 1 : cache.sym_size(3);
    return call.shaped(name, {at::kFloat}, {{heads * width}}).reshape_symint({heads, width});
  };
  const Tensor of_keys = scales("k_descale", in.key);
  const Tensor of_values = scales("v_descale", in.value);
  if (!call.has_values()) return {};

  const auto per_query_head = [&](const Tensor& rows) {
    return rows.repeat_interleave(in.query.size(1) / rows.size(0), 0);
  };
  in.query = in.query.mul(per_query_head(of_keys));
  Attend attention(call, in);
  attention.add_paged("block_table");
  out.copy_(attention.run(at::kFloat).mul_(per_query_head(of_values)).view(out.sizes()));
  return {};
}

template <class Mask>
Results attend_to_self(const Call& call, const Mask& add_mask) {
  return attend(call, packed_operands(call), [&](Attend& it) {
    const Integers lengths = lengths_of(call, "seq_len");
    it.add_packed("seq_len", lengths, lengths);
    add_mask(it);
  });
}

Results flash_attention_unpad(const Call& call) {
  if (call.given("kernel_type")) call.mode("kernel_type", {0, 2});
  return attend_to_self(call, [](Attend&) {});
}

Results flash_attention_v3(const Call& call) {
  if (call.given("mask_type")) call.mode("mask_type", {3});
  return attend_to_self(call, [](Attend& it) { it.make_causal(); });
}

/// A float16 mask is added to the scores. A bfloat16 one hides a key wherever it is not 0.
Results flash_attention(const Call& call) {
  const Tensor given = call.tensor("mask", {call.tensor("query").scalar_type()});
  call.tensor("mask", {}, 2, 4);
  return attend_to_self(call, [&](Attend& it) {
    Problem& problem = it.problem;
    Tensor mask = given.dim() == 2 ? given.unsqueeze(0) : given;
    if (mask.dim() == 3) mask = mask.unsqueeze(1);
    const std::int64_t tokens = problem.longest(&Item::keys);
    TORCH_CHECK((mask.size(0) == 1 || mask.size(0) == std::ssize(problem.items)) &&
                    (mask.size(1) == 1 || mask.size(1) == problem.attention.heads) &&
                    mask.size(2) >= tokens && mask.size(3) >= tokens,
                call.op(), ": mask must cover 1 or ", problem.items.size(), " sequences of ",
                tokens, " tokens, but got shape ", given.sizes());
    mask = mask.narrow(2, 0, tokens).narrow(3, 0, tokens);
    if (mask.scalar_type() == at::kHalf) {
      problem.bias = Grid(mask, "BNSD");
    } else {
      problem.mask = Grid(mask.ne(0), "BNSD");
    }
  });
}

Operands with_rope(const Call& call, const char* key, Operands in) {
  in.query_rope = call.tensor("q_rope", {in.query.scalar_type()});
  in.key_rope = call.tensor("k_rope", {in.query.scalar_type()});
  check_rows(call, "q_rope", in.query_rope, in.query, attention::kRopeWidth);
  check_rows(call, "k_rope", in.key_rope, in.key, attention::kRopeWidth);
  return checked(call, key, in);
}

Results latent_attention(const Call& call) {
  const auto [heads, key_heads] = heads_of(call, "q_headnum", "kv_headnum");
  const Tensor query = call.tensor("q_nope", kHalves, 3);
  call.check_shape("q_nope", query, {{query.sym_size(0), heads, kLatentWidth}});
  const Tensor cache = cache_of(call, "ctkv", query.scalar_type(), key_heads);
  const Operands in = with_rope(call, "ctkv", {query, cache, cache});
  call.tensor("block_tables", {at::kInt}, 2);
  for (const auto& [name, usual] : {std::pair{"mask_type", "undefined"},
                                    {"calc_type", "calc_type_undefined"},
                                    {"cache_mode", "krope_ctkv"}}) {
    call.implemented(!call.given(name) || call[name].toStringView() == usual, "a ", name,
                     " other than '", usual, "'");
  }
  const Tensor out = call.has("output") ? checked_out(call, "output", in, {query.scalar_type()})
                                        : call.empty(query.sym_sizes(), query.scalar_type());
  if (call.has_values()) {
    Attend attention(call, in, "qk_scale");
    attention.add_paged("block_tables");
    attention.write(atb_output_or_copy(call, "output", out));
  }
  return call.has("output") ? Results{} : Results{out};
}

Results ring_mla(const Call& call) {
  constexpr std::int64_t kWidth = 128;
  const auto [heads, key_heads] = heads_of(call, "head_num", "kv_head_num");
  const Tensor query = call.tensor("q_nope", kHalves, 3);
  const c10::ScalarType dtype = query.scalar_type();
  const c10::SymInt tokens = query.sym_size(0);
  call.check_shape("q_nope", query, {{tokens, heads, kWidth}});
  const Tensor value = call.tensor("value", {dtype}, 3);
  call.check_shape("value", value, {{value.sym_size(0), key_heads, kWidth}});
  const Operands in = with_rope(call, "k_nope", {query, call.tensor("k_nope", {dtype}), value});
  call.word("kernel_type", {"kernel_type_high_precision", "kernel_type_default"});
  call.word("input_layout", {"type_bsnd"});
  const bool causal = call.word("mask_type", {"no_mask", "mask_type_triu"}) != "no_mask";
  const bool continues =
      call.word("calc_type", {"calc_type_first_ring", "calc_type_default"}) == "calc_type_default";
  const auto like_out = [&](const char* name) {
    call.needed(name);
    return call.shaped(name, {dtype}, {query.sym_sizes()});
  };
  const auto like_lse = [&, heads = heads](const char* name) {
    call.needed(name);
    return call.shaped(name, {at::kFloat}, {{heads, tokens}});
  };
  const Tensor before = continues ? like_out("pre_out") : Tensor();
  const Tensor lse_before = continues ? like_lse("prev_lse") : Tensor();
  if (!continues) report_ignored(call, "pre_out", "unless calc_type is 'calc_type_default'");
  const bool in_place = call.has("output");
  const Tensor out = in_place ? like_out("output") : call.empty(query.sym_sizes(), dtype);
  const Tensor lse_out =
      in_place ? like_lse("softmax_lse") : call.empty({heads, tokens}, at::kFloat);
  Results results = in_place ? Results{} : Results{out, lse_out};
  if (!call.has_values()) return results;

  const Integers lengths = lengths_of(call, "seqlen");
  const Tensor& seqlen = call["seqlen"].toTensor();
  TORCH_CHECK(seqlen.is_cpu() && (seqlen.dim() == 1 || (seqlen.dim() == 2 && seqlen.size(0) == 2)),
              call.op(), ": seqlen must be on the CPU, with shape [batch] or [2, batch], but got ",
              seqlen.sizes(), " on ", seqlen.device());
  Attend attention(call, in, "qk_scale");
  attention.add_packed("seqlen", {lengths.begin(), lengths.begin() + seqlen.size(-1)},
                       {lengths.end() - seqlen.size(-1), lengths.end()});
  if (causal) attention.make_causal();
  Tensor lse = call.empty({tokens, heads}, at::kFloat);
  Tensor result = attention.run(continues ? at::kFloat : dtype, lse);
  if (continues) {
    std::tie(result, lse) = attention::merge_parts(at::stack({lse_before.t(), lse}),
                                                   at::stack({before.to(at::kFloat), result}));
  }
  const Tensor lse_target = atb_output_or_copy(call, "softmax_lse", lse_out);
  atb_output_or_copy(call, "output", out).copy_(result);
  lse_target.copy_(lse.t());
  return results;
}

constexpr const char* kLatentLacks = "mask, qseqlen, qk_descale, pv_descale";
constexpr const char* kLatentLimits = "mask_type, calc_type and cache_mode other than the defaults";

const Operators kAttention{
    {.schema = "atb::_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int "
               "num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor "
               "context_lens, Tensor(a!) out, *, Tensor? workspace=None) -> ()",
     .run = paged_attention,
     .tuned = true},
    {.schema = "atb::_npu_paged_attention_get_workspace(Tensor query, Tensor key_cache, Tensor "
               "value_cache, int num_kv_heads, int num_heads, float scale_value, Tensor "
               "block_table, Tensor context_lens, Tensor(a!) out) -> Tensor",
     .run = workspace},
    {.schema = "atb::_npu_paged_attention_mla(Tensor query, Tensor key_cache, int num_kv_heads, "
               "int num_heads, float scale_value, Tensor block_table, Tensor context_lens, int "
               "mla_vheadsize, Tensor(a!) out) -> ()",
     .run = paged_attention,
     .tuned = true},
    {.schema = "atb::_npu_paged_attention_quant(Tensor query, Tensor key_cache, Tensor "
               "value_cache, int num_kv_heads, int num_heads, float scale_value, Tensor "
               "block_table, Tensor context_lens, int quant_type, int outdata_type, Tensor "
               "k_descale, Tensor v_descale, Tensor(a!) out) -> ()",
     .run = paged_attention_quant,
     .tuned = true},
    {.schema = "atb::_npu_paged_attention_splitfuse(Tensor query, Tensor key_cache, Tensor "
               "value_cache, Tensor block_table, Tensor context_lens, Tensor mask, Tensor seq_len, "
               "int num_kv_heads, int num_heads, float scale_value, Tensor(a!) out) -> ()",
     .run = splitfuse,
     .tuned = true},
    {.schema = "atb::_npu_paged_attention_splitfuse_v2(Tensor query, Tensor key_cache, Tensor "
               "value_cache, Tensor block_table, Tensor context_lens, Tensor mask, Tensor seq_len, "
               "int num_kv_heads, int num_heads, float scale_value, *, int? mask_type=5, "
               "Tensor(a!) out) -> ()",
     .run = causal_paged,
     .tuned = true},
    {.schema = "atb::_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor "
               "value_cache, Tensor block_table, Tensor mask, Tensor seq_len, Tensor context_lens, "
               "int num_kv_heads, int num_heads, float scale_value, Tensor(a!) out) -> ()",
     .run = causal_paged,
     .tuned = true},
    {.schema =
         "atb::_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor "
         "seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
     .run = flash_attention,
     .tuned = true},
    {.schema = "atb::_npu_flash_attention_v3(Tensor query, Tensor key, Tensor value, Tensor mask, "
               "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads, *, int? "
               "mask_type=3, Tensor(a!) out) -> ()",
     .run = flash_attention_v3,
     .tuned = true},
    {.schema = "atb::_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, Tensor "
               "seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
     .run = flash_attention_unpad,
     .tuned = true},
    {.schema = "atb::_npu_flash_attention_unpad_v2(Tensor query, Tensor key, Tensor value, Tensor "
               "seq_len, float scale_value, int num_heads, int num_kv_heads, *, int? "
               "kernel_type=0, Tensor(a!) out) -> ()",
     .run = flash_attention_unpad,
     .tuned = true},
    {.schema = "atb::npu_multi_head_latent_attention(Tensor q_nope, Tensor q_rope, Tensor ctkv, "
               "Tensor k_rope, Tensor block_tables, SymInt[] context_lens, int q_headnum, float "
               "qk_scale, int kv_headnum, *, Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? "
               "qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? "
               "calc_type=None, str? cache_mode=None) -> Tensor",
     .run = latent_attention,
     .tuned = true,
     .lacks = kLatentLacks,
     .limits = kLatentLimits},
    {.schema = "atb::npu_multi_head_latent_attention.out(Tensor q_nope, Tensor q_rope, Tensor "
               "ctkv, Tensor k_rope, Tensor block_tables, SymInt[] context_lens, int q_headnum, "
               "float qk_scale, int kv_headnum, *, Tensor? mask=None, SymInt[]? qseqlen=None, "
               "Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? "
               "calc_type=None, str? cache_mode=None, Tensor(a!) output) -> Tensor(a!)",
     .run = latent_attention,
     .tuned = true,
     .lacks = kLatentLacks,
     .limits = kLatentLimits},
    {.schema =
         "atb::npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor "
         "value, Tensor mask, Tensor seqlen, int head_num, int kv_head_num, *, Tensor? "
         "pre_out=None, Tensor? prev_lse=None, float qk_scale=1, str? kernel_type=None, str? "
         "mask_type=None, str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)",
     .run = ring_mla,
     .tuned = true},
    {.schema =
         "atb::npu_ring_mla.out(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor "
         "value, Tensor mask, Tensor seqlen, int head_num, int kv_head_num, *, Tensor? "
         "pre_out=None, Tensor? prev_lse=None, float qk_scale=1, str? kernel_type=None, str? "
         "mask_type=None, str? input_layout=None, str? calc_type=None, Tensor(a!) output, "
         "Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))",
     .run = ring_mla,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::atb_attention
