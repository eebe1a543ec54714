// What comes before multi-head latent attention: projections, norms, rope, and the cache writes.

#include <ATen/ops/cat.h>

#include <algorithm>

#include "support/integers.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"
#include "torch/ops/matmul/float32_matmul.h"
#include "torch/ops/norm/float32_rms_norm.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/rope/rotary_embedding.h"

namespace foothill::npu::latent_inputs {
namespace {

using attention::Span;

/// A float32 row for each token, on its way to a cache, which holds `rows * scale` if it is int8.
struct Write {
  const char* name;
  Tensor cache;
  Tensor rows;
  Tensor scale;
};

void store(const Call& call, std::initializer_list<Write> writes, const Integers& slots, bool nz) {
  Tensors pages;
  for (const Write& write : writes) {
    report_shared_slots(call, slots, write.rows);
    pages.push_back(nz ? as_nz_pages(call, write.name, write.cache) : write.cache);
  }
  auto target = pages.begin();
  for (const auto& [name, cache, rows, scale] : writes) {
    store_rows(*target++, slots,
               scale.defined() ? to_int8(rows.mul(scale)) : rows.to(cache.scalar_type()));
  }
}

/// Each sequence fills whole blocks from their starts. `blocks` names them in order.
Integers slots_by_block(const Call& call, const char* name, const Integers& blocks,
                        const std::vector<Span>& sequences, std::int64_t block_size) {
  std::int64_t needed = 0;
  for (const Span& sequence : sequences) needed += ceil_div(sequence.count, block_size);
  call.require(std::ssize(blocks) == needed, name, " must name the ", needed,
               " blocks that the sequences fill, but got ", blocks.size());
  Integers slots;
  std::int64_t first = 0;
  for (const Span& sequence : sequences) {
    for (std::int64_t i = 0; i < sequence.count; ++i) {
      const std::int64_t block = blocks[first + i / block_size];
      slots.push_back(block == kNoSlot ? kNoSlot : block * block_size + i % block_size);
    }
    first += ceil_div(sequence.count, block_size);
  }
  return slots;
}

/// The slots that `index` stands for, in pages that have one head.
Integers indexed_slots(const Call& call, std::string_view mode, const Tensor& pages,
                       std::int64_t batch, std::int64_t tokens) {
  const std::int64_t size = pages.size(1);
  if (mode == "Norm") {
    call.shaped("index", {}, {{batch, tokens}});
    Integers slots = call.integers("index", kNoSlot, size - 1);
    for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
      if (slots[i] != kNoSlot) slots[i] += i / tokens * size;
    }
    return slots;
  }
  Integers slots = slots_of(call, "index", pages);
  if (!mode.starts_with("PA_BLK")) {
    call.shaped("index", {}, {{batch * tokens}, {batch, tokens}});
    return slots;
  }
  for (std::int64_t& slot : slots) slot = slot == kNoSlot ? kNoSlot : slot / size;
  return slots_by_block(call, "index", slots, std::vector<Span>(batch, {0, tokens}), size);
}

Results kv_rmsnorm_rope_cache(const Call& call) {
  const Tensor kv = call.tensor("kv", kHalves, 4);
  const c10::ScalarType dtype = kv.scalar_type();
  const c10::SymInt batch = kv.sym_size(0);
  const c10::SymInt tokens = kv.sym_size(2);
  // With a separate value, the whole of kv is the key, and rope turns the front of its norm.
  const bool separate = call.given("v");
  const std::int64_t key_width = separate ? 192 : attention::kRopeWidth;
  const std::int64_t value_width = separate ? 128 : kLatentWidth;
  call.shaped("kv", {}, {{batch, 1, tokens, separate ? key_width : key_width + value_width}});
  const Tensor v = call.shaped("v", {dtype}, {{batch, 1, tokens, value_width}});
  const Tensor gamma = call.shaped("gamma", {dtype}, {{separate ? key_width : value_width}});
  const Tensor cos = call.shaped(
      "cos", {dtype},
      {{batch, 1, tokens, attention::kRopeWidth}, {batch, 1, 1, attention::kRopeWidth}});
  const Tensor sin = call.shaped("sin", {dtype}, {cos.sym_sizes()});
  call.tensor("index", {at::kLong});
  const std::string_view mode =
      call.word("cache_mode", {"Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"});

  const Tensor first = call.tensor("k_cache", {}, 4);
  const c10::SymInt size = first.sym_size(mode == "Norm" ? 2 : 1);
  call.check_not_empty("k_cache", first);
  const auto target = [&](const char* name, const char* scale_name, std::int64_t width) {
    const Tensor scale = call.shaped(scale_name, {at::kFloat}, {{width}, {1, width}, {1}});
    const Tensor cache =
        call.shaped(name, {scale.defined() ? at::kChar : dtype},
                    {mode == "Norm" ? c10::SymDimVector{batch, 1, size, width}
                                    : c10::SymDimVector{first.sym_size(0), size, 1, width}});
    return Write{name, writable(call, cache), call.empty({batch, 1, tokens, width}, dtype), scale};
  };
  Write key = target("k_cache", "k_rope_scale", key_width);
  Write value = target("ckv_cache", "c_kv_scale", value_width);
  Results results{key.rows, value.rows};
  if (is_functional(call)) results.insert(results.end(), {key.cache, value.cache});
  if (!call.has_values()) return results;

  if (mode == "Norm") {
    if (call.flag("is_output_kv")) report_ignored(call, "is_output_kv", "in cache_mode 'Norm'");
    for (Write* write : {&key, &value}) write->cache = write->cache.transpose(1, 2);
  }
  const Integers slots = indexed_slots(call, mode, key.cache, kv.size(0), kv.size(2));
  if (kv.numel() == 0) return results;
  const Tensor norm = float32_rms_norm(kv.narrow(3, 0, gamma.size(0)), gamma, call.real("epsilon"));
  if (separate) {
    key.rows = at::cat({interleave_rope(norm.narrow(3, 0, attention::kRopeWidth), cos, sin),
                        norm.slice(3, attention::kRopeWidth)},
                       3);
    value.rows = v.to(at::kFloat);
  } else {
    key.rows = interleave_rope(kv.slice(3, value_width).to(at::kFloat), cos, sin);
    value.rows = norm;
  }
  store(call, {key, value}, slots, mode.ends_with("NZ"));
  if (call.flag("is_output_kv") && mode != "Norm") {
    results[0].toTensor().copy_(key.rows);
    results[1].toTensor().copy_(value.rows);
  } else {
    for (const int i : {0, 1}) mark_unwritten(results[i].toTensor());
  }
  return results;
}

void check_size(const Call& call, const char* what, const c10::SymInt& size,
                std::initializer_list<std::int64_t> choices) {
  TORCH_CHECK(std::ranges::count(choices, size.guard_int(__FILE__, __LINE__)) > 0, call.op(), ": ",
              what, " must be one of ", c10::Join(", ", choices), ", but got ", size);
}

/// Codes, and a scale for each row.
std::pair<Tensor, Tensor> quantized_rows(const Call& call, const Tensor& x) {
  const auto [codes, scales] = encoded_by_row(call, x);
  return {codes, scales.unsqueeze(-1)};
}

/// The three versions of npu_mla_prolog. The first two tell what is quantised by its dtype.
class Prolog {
 public:
  explicit Prolog(const Call& call)
      : call_(call),
        x_(call.tensor("token_x", {at::kBFloat16, at::kChar})),
        uk_(call.tensor("weight_uk", {at::kBFloat16}, 3)),
        uq_(call.tensor("weight_uq_qr", {at::kBFloat16, at::kChar}, 2)),
        mode_(call.has("weight_quant_mode")
                  ? call.word("cache_mode",
                              {"PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"})
                  : call.word("cache_mode", {"PA_BSND", "PA_NZ"})) {
    call.tensor("token_x", {}, 2, 3);
    leading_.assign(x_.sym_sizes().begin(), x_.sym_sizes().end() - 1);
    tokens_ = x_.dim() == 2 ? leading_[0] : leading_[0] * leading_[1];
    check_weights();
    check_caches();
    if (call.has("weight_quant_mode")) check_modes();
  }

  Results run() {
    const c10::SymInt heads = uk_.sym_size(0);
    query_ = call_.empty(shape({heads, kLatentWidth}), int8_query() ? at::kChar : at::kBFloat16);
    query_rope_ = call_.empty(shape({heads, attention::kRopeWidth}), at::kBFloat16);
    if (int8_query()) query_scale_ = call_.empty({tokens_, heads, 1}, at::kFloat);
    if (call_.has("query_norm_flag") && call_.flag("query_norm_flag")) {
      norm_ = call_.empty(shape({uq_.sym_size(0)}), uq_.scalar_type());
      if (is_int8(uq_)) norm_scale_ = call_.empty({tokens_, 1}, at::kFloat);
    }
    if (call_.has_values() && x_.numel() > 0) {
      const Integers slots = checked_slots();
      write_queries();
      write_keys(slots);
    }

    Results results{query_, query_rope_};
    if (call_.has("query_norm_flag")) {
      const auto or_empty = [&](const Tensor& result, c10::ScalarType dtype) {
        return result.defined() ? result : call_.empty({0}, dtype);
      };
      results.insert(results.end(),
                     {or_empty(query_scale_, at::kFloat), or_empty(norm_, uq_.scalar_type()),
                      or_empty(norm_scale_, at::kFloat)});
      if (is_functional(call_)) results.insert(results.end(), {latent_.cache, rope_.cache});
    } else if (std::string_view(call_.op()).ends_with("v2")) {
      results.emplace_back(int8_query() ? query_scale_
                                        : mark_unwritten(call_.empty({1}, at::kFloat)));
    }
    return results;
  }

 private:
  static bool is_int8(const Tensor& tensor) { return tensor.scalar_type() == at::kChar; }
  bool int8_query() const { return is_int8(x_) && is_int8(latent_.cache); }
  bool paged() const { return mode_.starts_with("PA"); }
  double factor(const char* name) const { return call_.has(name) ? call_.real(name) : 1; }

  c10::SymDimVector shape(c10::SymIntArrayRef row) const {
    c10::SymDimVector sizes = leading_;
    sizes.append(row.begin(), row.end());
    return sizes;
  }

  /// A scale that must be given if `wanted`, and not otherwise.
  Tensor scale(const char* name, bool wanted,
               std::initializer_list<c10::SymIntArrayRef> shapes) const {
    call_.require(call_.given(name) == wanted, "with these dtypes, ", name,
                  wanted ? " must be a tensor, but got None" : " must be None, but got a tensor");
    return call_.shaped(name, {at::kFloat}, shapes);
  }

  void check_weights() const {
    const bool int8_x = is_int8(x_);
    call_.require(!int8_x || std::string_view(call_.op()) != "npu_mla_prolog",
                  "token_x must be bfloat16, but got int8");
    const c10::SymInt hidden = x_.sym_size(-1);
    const c10::SymInt rank = uq_.sym_size(0);
    const c10::SymInt heads = uk_.sym_size(0);
    const c10::SymInt outputs = heads * (uk_.sym_size(1) + attention::kRopeWidth);
    constexpr std::int64_t kKeyWidth = kLatentWidth + attention::kRopeWidth;
    check_size(call_, "the last dimension of token_x", hidden,
               {1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192});
    check_size(call_, "the first dimension of weight_uq_qr", rank, {1536, 2048});
    check_size(call_, "the first dimension of weight_uk", heads, {1, 2, 4, 8, 16, 32, 64, 128});
    check_size(call_, "the second dimension of weight_uk", uk_.sym_size(1), {128, 192});
    call_.shaped("weight_uk", {}, {{heads, uk_.sym_size(1), kLatentWidth}});
    call_.shaped("weight_uq_qr", {int8_x ? at::kChar : uq_.scalar_type()}, {{rank, outputs}});
    call_.shaped("weight_dq", {x_.scalar_type()}, {{hidden, rank}});
    call_.shaped("weight_dkv_kr", {x_.scalar_type()}, {{hidden, kKeyWidth}});
    call_.shaped("rmsnorm_gamma_cq", {at::kBFloat16}, {{rank}});
    call_.shaped("rmsnorm_gamma_ckv", {at::kBFloat16}, {{kLatentWidth}});
    for (const char* name : {"rope_sin", "rope_cos"}) {
      call_.shaped(name, {at::kBFloat16}, {shape({attention::kRopeWidth})});
    }
    scale("dequant_scale_x", int8_x, {{tokens_, 1}});
    scale("dequant_scale_w_dq", int8_x, {{1, rank}});
    scale("dequant_scale_w_dkv_kr", int8_x, {{1, kKeyWidth}});
    scale("dequant_scale_w_uq_qr", is_int8(uq_), {{1, outputs}});
    scale("smooth_scales_cq", is_int8(uq_) && call_.given("smooth_scales_cq"), {{1, rank}});
  }

  void check_caches() {
    const Tensor latent = call_.tensor("kv_cache", {at::kBFloat16, uq_.scalar_type()});
    c10::SymDimVector sizes = shape({1, 0});
    if (paged()) {
      call_.tensor("kv_cache", {}, 4, 4);
      sizes = {latent.sym_size(0), latent.sym_size(1), 1, 0};
      TORCH_CHECK(sizes[1] >= 16 && sizes[1] <= 1024 && sizes[1] % 16 == 0, call_.op(), ": a ",
                  "block of kv_cache must hold a multiple of 16 tokens up to 1024, but got ",
                  sizes[1]);
      call_.needed("cache_index", {at::kLong});
    } else {
      call_.tensor("token_x", {}, std::ssize(mode_) - 1, std::ssize(mode_) - 1);
    }
    const auto target = [&](const char* name, const char* scale_name, std::int64_t width,
                            bool int8) {
      sizes.back() = width;
      const Tensor cache = call_.shaped(name, {int8 ? at::kChar : at::kBFloat16}, {sizes});
      return Write{
          name, writable(call_, cache), {}, scale(scale_name, int8, {{1, width}, {1}, {1, 1}})};
    };
    latent_ = target("kv_cache", "quant_scale_ckv", kLatentWidth, is_int8(latent));
    rope_ = target("kr_cache", "quant_scale_ckr", attention::kRopeWidth,
                   is_int8(latent) && !is_int8(x_));
  }

  void check_modes() const {
    const auto agrees = [&](const char* name, std::int64_t expected) {
      TORCH_CHECK(call_.integer(name) == expected, call_.op(), ": with these dtypes, ", name,
                  " must be ", expected, ", but got ", call_.integer(name));
    };
    agrees("weight_quant_mode", int{is_int8(x_)} + int{is_int8(uq_)});
    agrees("kv_cache_quant_mode", int{is_int8(latent_.cache)} + int{is_int8(rope_.cache)});
    agrees("query_quant_mode", int{int8_query()});
  }

  Integers checked_slots() const {
    Integers slots;
    if (!paged()) {
      for (std::int64_t i = 0; i < tokens_; ++i) slots.push_back(i);
      return slots;
    }
    const Tensor& cache = latent_.cache;
    if (!mode_.starts_with("PA_BLK")) {
      call_.shaped("cache_index", {}, {leading_, {tokens_}});
      return slots_of(call_, "cache_index", cache);
    }
    std::vector<Span> sequences(x_.size(0), {0, x_.size(1)});
    if (x_.dim() == 2) {
      call_.needed("actual_seq_len", {at::kInt});
      sequences = attention::packed_spans(call_, "actual_seq_len", call_.integers("actual_seq_len"),
                                          x_.size(0), false);
    }
    return slots_by_block(call_, "cache_index",
                          call_.integers("cache_index", kNoSlot, cache.size(0) - 1), sequences,
                          cache.size(1));
  }

  Tensor projected(const char* weight, const char* weight_scale) const {
    Tensor sums = float32_matmul(x_.flatten(0, -2), call_.tensor(weight));
    if (is_int8(x_)) sums.mul_(call_.tensor("dequant_scale_x")).mul_(call_.tensor(weight_scale));
    return sums;
  }

  /// `x` is (tokens, heads, attention::kRopeWidth).
  Tensor with_rope(const Tensor& x) const {
    const auto table = [&](const char* name) {
      return call_.tensor(name).reshape({-1, 1, attention::kRopeWidth});
    };
    return interleave_rope(x, table("rope_cos"), table("rope_sin"));
  }

  static void fill(const Tensor& result, const Tensor& values) {
    if (result.defined()) result.view(values.sizes()).copy_(values);
  }

  void write_queries() const {
    Tensor norm =
        float32_rms_norm(projected("weight_dq", "dequant_scale_w_dq"),
                         call_.tensor("rmsnorm_gamma_cq"), call_.real("rmsnorm_epsilon_cq"))
            .mul_(factor("qc_qr_scale"));
    Tensor norm_scale;
    if (call_.given("smooth_scales_cq")) norm.mul_(call_.tensor("smooth_scales_cq"));
    if (is_int8(uq_)) std::tie(norm, norm_scale) = quantized_rows(call_, norm);
    Tensor heads = float32_matmul(norm.to(uq_.scalar_type()), uq_);
    if (is_int8(uq_)) heads.mul_(norm_scale).mul_(call_.tensor("dequant_scale_w_uq_qr"));
    heads = heads.unflatten(1, {uk_.size(0), -1});

    const Tensor plain = heads.narrow(2, 0, uk_.size(1)).to(at::kBFloat16);
    Tensor query = float32_matmul(plain.transpose(0, 1), uk_).transpose(0, 1);
    const Tensor rope = with_rope(heads.slice(2, uk_.size(1)));
    if (int8_query()) {
      Tensor scales;
      std::tie(query, scales) = quantized_rows(call_, query.to(at::kBFloat16).to(at::kFloat));
      fill(query_scale_, scales);
      // So that its scores share a scale with those of the two int8 parts.
      rope.mul_(latent_.scale.flatten()[0]).div_(scales);
    }
    fill(query_, query);
    fill(query_rope_, rope);
    fill(norm_, norm);
    fill(norm_scale_, norm_scale);
  }

  void write_keys(const Integers& slots) {
    const Tensor keys = projected("weight_dkv_kr", "dequant_scale_w_dkv_kr");
    Write latent = latent_;
    Write rope = rope_;
    latent.rows =
        float32_rms_norm(keys.narrow(1, 0, kLatentWidth), call_.tensor("rmsnorm_gamma_ckv"),
                         call_.real("rmsnorm_epsilon_ckv"))
            .mul_(factor("kc_scale"));
    rope.rows = with_rope(keys.slice(1, kLatentWidth).unsqueeze(1));
    if (mode_ == "TND") {
      for (Write* write : {&latent, &rope}) write->cache = write->cache.unsqueeze(0);
    }
    store(call_, {latent, rope}, slots, mode_.ends_with("NZ"));
  }

  const Call& call_;
  Tensor x_, uk_, uq_;
  std::string_view mode_;
  c10::SymDimVector leading_;
  c10::SymInt tokens_;
  Write latent_{}, rope_{};
  Tensor query_, query_rope_, query_scale_, norm_, norm_scale_;
};

Results mla_prolog(const Call& call) {
  TORCH_CHECK(!std::string_view(call.op()).ends_with("v2") || !is_chip(Generation::k950), call.op(),
              " is not supported on Ascend950. Use npu_mla_prolog_v3");
  if (call.has("weight_quant_mode")) {
    call.implemented(call.integer("weight_quant_mode", 0, 5) <= 2, "weight_quant_mode 3 to 5");
    call.implemented(call.integer("kv_cache_quant_mode", 0, 3) <= 2, "kv_cache_quant_mode 3");
  }
  return Prolog(call).run();
}

constexpr const char* kOffsets = "k_rope_offset, c_kv_offset";
constexpr const char* kOffsetsAndDtypes =
    "k_rope_offset, c_kv_offset, k_cache_dtype, ckv_cache_dtype";
constexpr const char* kPrologLacks =
    "k_nope_clip_alpha, ckvkr_repo_mode, quant_scale_repo_mode, tile_size, token_x_dtype, "
    "weight_dq_dtype, weight_uq_qr_dtype, weight_dkv_kr_dtype, kv_cache_dtype";
constexpr const char* kPrologLimits = "weight_quant_mode 3 to 5, kv_cache_quant_mode 3";

// Upstream's schemas of npu_kv_rmsnorm_rope_cache, npu_mla_prolog and its _v2 do not say that the
// caches are written and returned. A compiler would drop the writes, so ours do.
const Operators kLatentInputs{
    {.schema = "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor "
               "index, Tensor(a!) k_cache, Tensor(b!) ckv_cache, *, Tensor? k_rope_scale=None, "
               "Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, "
               "Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool "
               "is_output_kv=False) -> (Tensor(a!), Tensor(b!), Tensor, Tensor)",
     .run = kv_rmsnorm_rope_cache,
     .lacks = kOffsets},
    {.schema =
         "npu_kv_rmsnorm_rope_cache_v2(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor "
         "index, Tensor(a!) k_cache, Tensor(b!) ckv_cache, *, Tensor? k_rope_scale=None, Tensor? "
         "c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, "
         "float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False, int? "
         "k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor)",
     .run = kv_rmsnorm_rope_cache,
     .lacks = kOffsetsAndDtypes},
    {.schema =
         "npu_kv_rmsnorm_rope_cache_v2_functional(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, "
         "Tensor index, Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? "
         "c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, "
         "float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False, int? "
         "k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = kv_rmsnorm_rope_cache,
     .lacks = kOffsetsAndDtypes},
    {.schema =
         "npu_mla_prolog(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
         "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor "
         "rope_sin, Tensor rope_cos, Tensor cache_index, Tensor(a!) kv_cache, Tensor(b!) kr_cache, "
         "*, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? "
         "dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? "
         "quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, float "
         "rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode=\"PA_BSND\") "
         "-> (Tensor, Tensor, Tensor(a!), Tensor(b!))",
     .run = mla_prolog,
     .tuned = true},
    {.schema =
         "npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor "
         "weight_uk, Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, "
         "Tensor rope_sin, Tensor rope_cos, Tensor cache_index, Tensor(a!) kv_cache, Tensor(b!) "
         "kr_cache, *, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? "
         "dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? "
         "quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, float "
         "rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode=\"PA_BSND\") "
         "-> (Tensor, Tensor, Tensor(a!), Tensor(b!), Tensor)",
     .run = mla_prolog,
     .tuned = true},
    {.schema =
         "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor "
         "weight_uk, Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, "
         "Tensor rope_sin, Tensor rope_cos, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? "
         "cache_index=None, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? "
         "dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? "
         "quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "
         "Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float "
         "rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode=\"PA_BSND\", "
         "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, int "
         "query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int "
         "tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? "
         "weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? "
         "kv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     .run = mla_prolog,
     .tuned = true,
     .lacks = kPrologLacks,
     .limits = kPrologLimits},
    {.schema =
         "npu_mla_prolog_v3_functional(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, "
         "Tensor weight_uk, Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor "
         "rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor kv_cache, Tensor kr_cache, "
         "*, Tensor? cache_index=None, Tensor? dequant_scale_x=None, Tensor? "
         "dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? "
         "dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, "
         "Tensor? smooth_scales_cq=None, Tensor? actual_seq_len=None, Tensor? "
         "k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, "
         "str cache_mode=\"PA_BSND\", bool query_norm_flag=False, int weight_quant_mode=0, int "
         "kv_cache_quant_mode=0, int query_quant_mode=0, int ckvkr_repo_mode=0, int "
         "quant_scale_repo_mode=0, int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, "
         "int? token_x_dtype=None, int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? "
         "weight_dkv_kr_dtype=None, int? kv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, "
         "Tensor, Tensor, Tensor)",
     .run = mla_prolog,
     .tuned = true,
     .lacks = kPrologLacks,
     .limits = kPrologLimits},
};

}  // namespace
}  // namespace foothill::npu::latent_inputs
