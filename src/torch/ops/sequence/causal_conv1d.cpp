// Weighted sums over sliding windows of tokens: causal convolutions, and NSA's compression.

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>

#include "support/integers.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::token_windows {
namespace {

using attention::Span;

constexpr std::int64_t kTaps = 3;
constexpr std::int64_t kMostWindow = std::int64_t{1} << 20;

/// `count` windows, `stride` tokens apart, each as long as the first dimension of the weight.
struct Windows {
  c10::SymInt count;
  std::int64_t stride = 1;

  /// The token at one place of each window.
  Tensor tap(const Tensor& x, std::int64_t place) const {
    return x.slice_symint(0, place, count * stride + place, stride);
  }

  /// All are float32.
  Tensor sums(const Tensor& x, const Tensor& weight) const {
    Tensor total = tap(x, 0).mul(weight[0]);
    for (std::int64_t i = 1; i < weight.sym_size(0); ++i)
      total = total.addcmul(tap(x, i), weight[i]);
    return total;
  }

  void add_gradients(const Tensor& dy, const Tensor& x, const Tensor& weight, const Tensor& dx,
                     const Tensor& dw) const {
    for (std::int64_t i = 0; i < weight.sym_size(0); ++i) {
      tap(dx, i).addcmul_(dy, weight[i]);
      dw[i].add_(dy.mul(tap(x, i)).sum_to_size_symint(weight[i].sym_sizes()));
    }
  }
};

/// The float32 operands of npu_masked_causal_conv1d, with zeros before the first token.
struct Masked {
  explicit Masked(const Call& call)
      : input(call.tensor("input", kHalves, 3)), windows{input.sym_size(0)} {
    call.require_chip(Chips::kOnly950, "this operator");
    weight =
        call.shaped("weight", {input.scalar_type()}, {{kTaps, input.sym_size(2)}}).to(at::kFloat);
    mask = call.shaped("mask", {at::kBool}, {{input.sym_size(1), input.sym_size(0)}});
    padded = at::cat({call.zeros({kTaps - 1, input.sym_size(1), input.sym_size(2)}, at::kFloat),
                      input.to(at::kFloat)});
  }

  Tensor masked(const Tensor& y) const {
    return mask.defined() ? y.masked_fill(mask.t().unsqueeze(2).logical_not(), 0) : y;
  }

  Tensor input, weight, mask, padded;
  Windows windows;
};

Results masked_causal_conv1d(const Call& call) {
  const Masked in(call);
  return {in.masked(in.windows.sums(in.padded, in.weight)).to(in.input.scalar_type()).contiguous()};
}

Results masked_causal_conv1d_backward(const Call& call) {
  const Masked in(call);
  const c10::ScalarType dtype = in.input.scalar_type();
  const Tensor dy =
      in.masked(call.shaped("grad_output", {dtype}, {in.input.sym_sizes()}).to(at::kFloat));
  const Tensor dx = call.zeros(in.padded.sym_sizes(), at::kFloat);
  const Tensor dw = call.zeros(in.weight.sym_sizes(), at::kFloat);
  in.windows.add_gradients(dy, in.padded, in.weight, dx, dw);
  return {dx.slice(0, kTaps - 1).to(dtype), dw.to(dtype)};
}

/// A convolution that continues each sequence from the tokens that a row of conv_states keeps.
class Continued {
 public:
  Continued(const Call& call, const Tensor& x, const Tensor& states)
      : call_(call), x_(x), states_(states), weight_(call.tensor("weight").to(at::kFloat)) {
    const Integers starts = call.integers("query_start_loc", 0, x.size(0));
    TORCH_CHECK(std::ranges::is_sorted(starts), call.op(),
                ": query_start_loc must never fall, but got ", c10::IntArrayRef(starts));
    for (std::size_t i = 1; i < starts.size(); ++i)
      sequences_.push_back({starts[i - 1], starts[i] - starts[i - 1]});
    const Tensor given = call.tensor("x");
    for (std::int64_t i = 0; starts.empty() && i < given.size(0); ++i)
      sequences_.push_back({i * given.size(1), given.size(1)});
    accepted_ = per_sequence("num_accepted_tokens");
    computed_ = per_sequence("num_computed_tokens");
    for (const char* name : kBlockArguments) blocks_.push_back(per_sequence(name));
    lines_ = call.integers("cache_indices");
    if (call.given("cache_indices")) {
      attention::check_same_count(call, "cache_indices", call.tensor("cache_indices").size(0), "x",
                                  sequences_.size());
    }
  }

  /// Fills the rows of `out` that belong to a sequence, and updates the states once all is checked.
  void run(const Tensor& out) {
    for (std::int64_t i = 0; i < std::ssize(sequences_); ++i) {
      const std::int64_t column = by_blocks() ? blocks_[2][i] : 0;
      if (entry(i, column) != call_.integer("pad_slot_id") && sequences_[i].count > 0)
        convolve(i, line(i, column), out);
    }
    for (const auto& [state, tokens] : writes_) state.slice(0, -tokens.size(0)).copy_(tokens);
  }

  /// With prefix caching, a sequence has a state for each of its blocks.
  static constexpr std::array kBlockArguments{
      "block_idx_first_scheduled_token", "block_idx_last_scheduled_token", "initial_state_idx"};

 private:
  bool by_blocks() const { return !blocks_[0].empty(); }

  Integers per_sequence(const char* name) const {
    Integers values = call_.integers(name, 0, std::numeric_limits<std::int32_t>::max());
    if (call_.given(name))
      attention::check_same_count(call_, name, values.size(), "x", sequences_.size());
    return values;
  }

  std::int64_t entry(std::int64_t sequence, std::int64_t column) const {
    if (!call_.given("cache_indices")) return sequence;
    const std::int64_t columns = std::ssize(lines_) / std::ssize(sequences_);
    call_.require(column < columns, "cache_indices must have a column for block ", column,
                  ", but got ", columns);
    return lines_[sequence * columns + column];
  }

  Tensor line(std::int64_t sequence, std::int64_t column) const {
    const std::int64_t index = entry(sequence, column);
    TORCH_CHECK(index >= 0 && index < states_.size(0), call_.op(),
                ": cache_indices must name one of the ", states_.size(0),
                " rows of conv_states, but got ", index);
    return states_[index];
  }

  void convolve(std::int64_t i, const Tensor& state, const Tensor& out) {
    const auto [first, count] = sequences_[i];
    const Tensor tokens = x_.narrow(0, first, count);
    const bool fresh = !computed_.empty() && computed_[i] == 0;
    const std::int64_t spare = state.size(0) - (kTaps - 1);
    const std::int64_t skipped = fresh ? 0 : accepted_.empty() ? spare : accepted_[i] - 1;
    call_.require(skipped >= 0 && skipped <= spare, "num_accepted_tokens must be from 1 to ",
                  spare + 1, ", but got ", skipped + 1);
    const Tensor before = state.narrow(0, 0, skipped + kTaps - 1);
    const Tensor history = at::cat({fresh ? before.new_zeros(before.sizes()) : before, tokens});
    writes_.emplace_back(line(i, by_blocks() ? blocks_[1][i] : 0),
                         history.slice(0, -state.size(0)));
    const Tensor window = history.slice(0, skipped);
    if (by_blocks()) keep_block_ends(i, window);

    const Tensor sums = Windows{count}.sums(window.to(at::kFloat), weight_);
    if (call_.word("conv_mode", {"default", "pangu"}) == "pangu")
      sums.slice(0, 0, larger(0, kTaps - 1 - computed_[i])).zero_();
    if (call_.integer("residual_connection") == 1) sums.add_(tokens);
    out.narrow(0, first, count).copy_(sums);
  }

  void keep_block_ends(std::int64_t i, const Tensor& window) {
    const std::int64_t size = call_.integer("block_size", 2, kMostWindow);
    const std::int64_t count = sequences_[i].count;
    std::int64_t end = round_down(computed_[i] + count - 1, size) - computed_[i];
    for (std::int64_t block = blocks_[1][i] - 1; block >= blocks_[0][i]; --block, end -= size) {
      TORCH_CHECK(end > 0, call_.op(), ": the ", count, " tokens of sequence ", i,
                  " must fill the blocks from ", kBlockArguments[0], " to before ",
                  kBlockArguments[1], ", but got ", blocks_[0][i], " and ", blocks_[1][i]);
      writes_.emplace_back(line(i, block), window.narrow(0, end, kTaps - 1));
    }
  }

  const Call& call_;
  Tensor x_, states_, weight_;
  std::vector<Span> sequences_;
  Integers accepted_, computed_, lines_;
  std::vector<Integers> blocks_;
  /// A state, and the tokens that end it.
  std::vector<std::pair<Tensor, Tensor>> writes_;
};

/// Upstream documents these as not supported yet. max_query_len is a hint for the chip's tiling.
void report_unsupported(const Call& call) {
  constexpr const char* kWhen = "in this convolution, or refuses it";
  for (const char* name : {"bias", "initial_state_mode"}) report_ignored(call, name, kWhen);
  if (call.word("activation", {"None", "silu", "swish"}) != "None") {
    report_ignored(call, "activation", kWhen);
  }
  if (call.given("run_mode") && call.integer("run_mode") != 0) {
    report_ignored(call, "run_mode", kWhen);
  }
}

Results fused_causal_conv1d(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  call.tensor("x", {}, 2, 3);
  const Tensor x = call.tensor("x", kHalves);
  call.check_not_empty("x", x);
  const c10::SymInt width = x.sym_size(-1);
  call.require(width >= 64 && width <= 16384 && width % 16 == 0,
               "the last dimension of x must be a multiple of 16 from 64 to 16384, but got ",
               width);
  call.shaped("weight", {x.scalar_type()}, {{kTaps, width}});
  const Tensor states = call.tensor("conv_states", {x.scalar_type()}, 3);
  call.shaped("conv_states", {}, {{states.sym_size(0), states.sym_size(1).max(kTaps - 1), width}});
  call.mode("residual_connection", {0, 1});
  if (x.dim() == 2) call.needed("query_start_loc");
  if (call.given("query_start_loc"))
    call.check_not_empty("query_start_loc", call.tensor("query_start_loc"));
  const bool by_blocks = std::ranges::any_of(Continued::kBlockArguments,
                                             [&](const char* name) { return call.given(name); });
  if (by_blocks || call.word("conv_mode", {"default", "pangu"}) == "pangu")
    call.needed("num_computed_tokens");
  if (by_blocks) {
    call.needed("cache_indices");
    for (const char* name : Continued::kBlockArguments) call.needed(name);
  }
  call.tensor("cache_indices", {at::kInt}, by_blocks ? 2 : 1);

  report_unsupported(call);
  // The chip skips the rows of padding, and those of no sequence.
  const bool in_place = std::string_view(call.op()).ends_with("v2");
  const Tensor out = in_place ? x.clone(at::MemoryFormat::Contiguous)
                              : mark_unwritten(call.empty(x.sym_sizes(), x.scalar_type()));
  if (call.has_values()) Continued(call, x.flatten(0, -2), states).run(out.flatten(0, -2));
  if (!in_place) return {out};
  x.copy_(out);
  return {};
}

/// The float32 operands of npu_nsa_compress, and the windows that fit in each sequence.
struct Compression {
  explicit Compression(const Call& call)
      : size(call.integer("compress_block_size", 1, kMostWindow)),
        stride(call.integer("compress_stride", 1, size)) {
    const Tensor input = call.tensor("input", kHalves, call.has("cache") ? 4 : 3);
    dtype = input.scalar_type();
    weight =
        call.shaped("weight", {dtype}, {{size, input.sym_size(-2)}}).to(at::kFloat).unsqueeze(2);
  }

  /// Calls `visit(tokens, windows)` for each sequence that holds a window.
  template <class Visit>
  void for_each(const Call& call, const Visit& visit) const {
    const std::int64_t tokens = call.tensor("input").sym_size(0).guard_int(__FILE__, __LINE__);
    for (const Span span : attention::packed_spans(
             call, "actual_seq_len", call.integers("actual_seq_len"), tokens, false)) {
      if (span.count >= size) visit(span, Windows{(span.count - size) / stride + 1, stride});
    }
  }

  std::int64_t size, stride;
  c10::ScalarType dtype;
  Tensor weight;
};

Results nsa_compress(const Call& call) {
  const Compression in(call);
  const Tensor x = call.tensor("input").to(at::kFloat);
  Tensors parts{x.slice(0, 0, 0)};
  in.for_each(call, [&](Span span, const Windows& windows) {
    parts.push_back(windows.sums(x.narrow(0, span.first, span.count), in.weight));
  });
  return {at::cat(parts).to(in.dtype).contiguous()};
}

Results nsa_compress_grad(const Call& call) {
  const Compression in(call);
  const Tensor x = call.tensor("input").to(at::kFloat);
  c10::SymInt done = 0;
  in.for_each(call, [&](Span, const Windows& windows) { done += windows.count; });
  const Tensor dy =
      call.shaped("grad", {in.dtype}, {{done, x.sym_size(1), x.sym_size(2)}}).to(at::kFloat);
  const Tensor dx = call.zeros(x.sym_sizes(), at::kFloat);
  const Tensor dw = call.zeros(in.weight.sym_sizes(), at::kFloat);
  done = 0;
  in.for_each(call, [&](Span span, const Windows& windows) {
    windows.add_gradients(dy.narrow_symint(0, done, windows.count),
                          x.narrow(0, span.first, span.count), in.weight,
                          dx.narrow(0, span.first, span.count), dw);
    done += windows.count;
  });
  return {dx.to(in.dtype), dw.squeeze(2).to(in.dtype)};
}

/// Compresses the last tokens of each paged sequence, if a window ends with them.
Results nsa_compress_infer(const Call& call) {
  const Compression in(call);
  const Tensor pages = call.tensor("input");
  call.shaped("input", {},
              {{pages.sym_size(0), call.integer("page_block_size", 1), pages.sym_size(2),
                pages.sym_size(3)}});
  const Tensor cache = call.tensor("cache", {in.dtype}, 3);
  call.shaped("cache", {}, {{cache.sym_size(0), pages.sym_size(2), pages.sym_size(3)}});
  const Integers lengths = call.integers("actual_seq_len", 0);
  call.shaped("slot_mapping", {at::kInt}, {{std::ssize(lengths)}});
  if (!call.has_values()) return {};

  const BlockTable table(call, "block_table", pages, std::ssize(lengths));
  const Integers given = call.integers("slot_mapping");
  Integers targets;
  Integers sources;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    if (lengths[i] < in.size || (lengths[i] - in.size) % in.stride != 0) continue;
    targets.push_back(given[i]);
    for (std::int64_t j = lengths[i] - in.size; j < lengths[i]; ++j)
      sources.push_back(table.slot(i, j));
  }
  call.check_range("slot_mapping", targets, kNoSlot, cache.size(0) - 1);
  const Tensor sums = Windows{std::ssize(targets), in.size}.sums(
      load_rows(pages, sources).to(at::kFloat), in.weight);
  store_rows(cache.unsqueeze(0), targets, sums.to(in.dtype));
  return {};
}

const Operators kWindows{
    {.schema =
         "npu_masked_causal_conv1d(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
     .run = masked_causal_conv1d,
     .gradient = Autodiff{}},
    {.schema = "npu_masked_causal_conv1d_backward(Tensor grad_output, Tensor input, Tensor weight, "
               "*, Tensor? mask=None) -> (Tensor, Tensor)",
     .run = masked_causal_conv1d_backward},
    {.schema =
         "npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states, *, Tensor? "
         "query_start_loc=None, Tensor? cache_indices=None, Tensor? initial_state_mode=None, "
         "Tensor? bias=None, Tensor? num_accepted_tokens=None, str? activation=\"None\", int? "
         "pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? max_query_len=-1, "
         "Tensor? num_computed_tokens=None, Tensor? block_idx_first_scheduled_token=None, Tensor? "
         "block_idx_last_scheduled_token=None, Tensor? initial_state_idx=None, int? "
         "block_size=128, str? conv_mode=\"default\") -> Tensor",
     .run = fused_causal_conv1d},
    {.schema =
         "npu_fused_causal_conv1d_v2(Tensor(a!) x, Tensor weight, Tensor(b!) conv_states, *, "
         "Tensor? query_start_loc=None, Tensor? cache_indices=None, Tensor? "
         "initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None, str? "
         "activation=\"None\", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, "
         "int? max_query_len=-1, Tensor? num_computed_tokens=None, Tensor? "
         "block_idx_first_scheduled_token=None, Tensor? block_idx_last_scheduled_token=None, "
         "Tensor? initial_state_idx=None, int? block_size=128, str? conv_mode=\"default\") -> ()",
     .run = fused_causal_conv1d},
    {.schema = "npu_nsa_compress(Tensor input, Tensor weight, int compress_block_size, int "
               "compress_stride, *, int[]? actual_seq_len=None) -> Tensor",
     .run = nsa_compress,
     .gradient = Autodiff{}},
    {.schema =
         "npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, int compress_block_size, "
         "int compress_stride, *, int[]? actual_seq_len=None) -> (Tensor, Tensor)",
     .run = nsa_compress_grad},
    {.schema = "npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, int "
               "compress_block_size, int compress_stride, int page_block_size, *, Tensor? "
               "block_table=None, int[]? actual_seq_len=None, Tensor(a!) cache) -> Tensor(a!)",
     .run = nsa_compress_infer},
};

}  // namespace
}  // namespace foothill::npu::token_windows
