// Causal convolutions of three taps over the tokens of each sequence.

#include <ATen/ops/cat.h>

#include "support/integers.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/sequence/sliding_windows.h"

namespace foothill::npu::causal_conv1d_ops {
namespace {

constexpr std::int64_t kTaps = 3;

/// Serves npu_masked_causal_conv1d and its backward operator.
Results masked_causal_conv1d(const Call& call) {
  const Tensor x = call.tensor("input", kHalves, 3);
  const c10::ScalarType dtype = x.scalar_type();
  const Tensor weight = call.shaped("weight", {dtype}, {{kTaps, x.sym_size(2)}}).to(at::kFloat);
  const Tensor mask = call.shaped("mask", {at::kBool}, {{x.sym_size(1), x.sym_size(0)}});
  const auto masked = [&](const Tensor& y) {
    return mask.defined() ? y.masked_fill(mask.t().unsqueeze(2).logical_not(), 0) : y;
  };
  const Tensor padded = at::cat(
      {call.zeros({kTaps - 1, x.sym_size(1), x.sym_size(2)}, at::kFloat), x.to(at::kFloat)});
  const SlidingWindows windows{x.sym_size(0)};
  if (!call.has("grad_output")) {
    return {masked(windows.sums(padded, weight)).to(dtype).contiguous()};
  }

  const Tensor dx = call.zeros(padded.sym_sizes(), at::kFloat);
  const Tensor dw = call.zeros(weight.sym_sizes(), at::kFloat);
  windows.add_gradients(masked(call.like("grad_output", x).to(at::kFloat)), padded, weight, dx, dw);
  return {dx.slice(0, kTaps - 1).to(dtype), dw.to(dtype)};
}

/// A convolution that continues each sequence from the tokens that a row of conv_states keeps. With
/// prefix caching, a sequence has such a row for each of its blocks.
class StatefulConv {
 public:
  StatefulConv(const Call& call, const Tensor& x) : call_(call), x_(x.flatten(0, -2)) {
    call.check_shape("conv_states", states_,
                     {{states_.sym_size(0), states_.sym_size(1).max(kTaps - 1), x.sym_size(-1)}});
    const Tensor starts = x.dim() == 2 ? call.needed("query_start_loc", kIndices)
                                       : call.tensor("query_start_loc", kIndices);
    call.check_not_empty("query_start_loc", starts);
    const c10::SymInt count = starts.defined() ? starts.sym_numel() - 1 : x.sym_size(0);
    const auto per_sequence = [&](const char* name, bool needed) {
      if (!needed && !call.given(name)) return Integers();
      attention::check_same_count(call, name, attention::count_of(call, name), "x", count);
      return call.has_values() ? call.integers(name, 0, kMaxInt32) : Integers();
    };
    accepted_ = per_sequence("num_accepted_tokens", false);
    computed_ = per_sequence("num_computed_tokens", by_blocks_ || pangu_);
    first_blocks_ = per_sequence(kFirstBlock, by_blocks_);
    last_blocks_ = per_sequence(kLastBlock, by_blocks_);
    initial_blocks_ = per_sequence("initial_state_idx", by_blocks_);
    if (by_blocks_) call.needed("cache_indices");
    const Tensor indices = call.tensor("cache_indices", {at::kInt}, by_blocks_ ? 2 : 1);
    if (indices.defined()) {
      attention::check_same_count(call, "cache_indices", indices.sym_size(0), "x", count);
    }
    if (!call.has_values()) return;

    rows_ = integers_of(indices.defined() ? indices : call.arange(count));
    columns_ = by_blocks_ ? indices.size(1) : 1;
    starts_ = starts.defined() ? call.integers("query_start_loc", 0, x_.size(0))
                               : integers_of(call.arange(count + 1).mul_(x.size(1)));
    call.require(std::ranges::is_sorted(starts_), "query_start_loc must never fall, but got ",
                 c10::IntArrayRef(starts_));
  }

  /// Fills the rows of `out` that belong to a sequence, and updates the states once all is checked.
  void run(const Tensor& out) {
    for (std::int64_t i = 0; i + 1 < std::ssize(starts_); ++i) {
      const std::int64_t block = by_blocks_ ? initial_blocks_[i] : 0;
      const std::int64_t count = starts_[i + 1] - starts_[i];
      if (row_of(i, block) == pad_slot_ || count == 0) continue;
      out.narrow(0, starts_[i], count)
          .copy_(convolve(i, state(i, block), x_.narrow(0, starts_[i], count)));
    }
    for (const auto& [state, tokens] : writes_) state.slice(0, -tokens.size(0)).copy_(tokens);
  }

 private:
  static constexpr const char* kFirstBlock = "block_idx_first_scheduled_token";
  static constexpr const char* kLastBlock = "block_idx_last_scheduled_token";

  std::int64_t row_of(std::int64_t sequence, std::int64_t block) const {
    call_.require(block < columns_, "cache_indices must have a column for block ", block,
                  ", but got ", columns_);
    return rows_[sequence * columns_ + block];
  }

  Tensor state(std::int64_t sequence, std::int64_t block) const {
    const std::int64_t row = row_of(sequence, block);
    call_.require(row >= 0 && row < states_.size(0), "cache_indices must name one of the ",
                  states_.size(0), " rows of conv_states, but got ", row);
    return states_[row];
  }

  Tensor convolve(std::int64_t i, const Tensor& initial, const Tensor& tokens) {
    const std::int64_t count = tokens.size(0);
    const bool fresh = !computed_.empty() && computed_[i] == 0;
    const std::int64_t spare = initial.size(0) - (kTaps - 1);
    const std::int64_t skipped = fresh ? 0 : accepted_.empty() ? spare : accepted_[i] - 1;
    call_.require(skipped >= 0 && skipped <= spare, "num_accepted_tokens must be from 1 to ",
                  spare + 1, ", but got ", skipped + 1);
    const Tensor before = initial.narrow(0, 0, skipped + kTaps - 1);
    const Tensor history = at::cat({fresh ? before.new_zeros(before.sizes()) : before, tokens});
    writes_.emplace_back(state(i, by_blocks_ ? last_blocks_[i] : 0),
                         history.slice(0, -initial.size(0)));
    const Tensor window = history.slice(0, skipped);
    if (by_blocks_) keep_block_ends(i, count, window);

    const Tensor sums = SlidingWindows{count}.sums(window.to(at::kFloat), weight_);
    if (pangu_) sums.slice(0, 0, larger(0, kTaps - 1 - computed_[i])).zero_();
    return residual_ ? sums.add_(tokens) : sums;
  }

  void keep_block_ends(std::int64_t i, std::int64_t count, const Tensor& window) {
    std::int64_t end = round_down(computed_[i] + count - 1, block_size_) - computed_[i];
    for (auto block = last_blocks_[i] - 1; block >= first_blocks_[i]; --block, end -= block_size_) {
      call_.require(end > 0, "the ", count, " tokens of sequence ", i,
                    " must fill the blocks from ", kFirstBlock, " to before ", kLastBlock,
                    ", but got ", first_blocks_[i], " and ", last_blocks_[i]);
      writes_.emplace_back(state(i, block), window.narrow(0, end, kTaps - 1));
    }
  }

  const Call& call_;
  Tensor x_;
  Tensor weight_ =
      call_.shaped("weight", {x_.scalar_type()}, {{kTaps, x_.sym_size(1)}}).to(at::kFloat);
  Tensor states_ = call_.tensor("conv_states", {x_.scalar_type()}, 3);
  std::int64_t pad_slot_ = call_.integer("pad_slot_id");
  bool residual_ = call_.mode("residual_connection", {0, 1}) == 1;
  bool pangu_ = call_.word("conv_mode", {"default", "pangu"}) == "pangu";
  bool by_blocks_ =
      call_.given(kFirstBlock) || call_.given(kLastBlock) || call_.given("initial_state_idx");
  std::int64_t block_size_ = by_blocks_ ? call_.integer("block_size", 2, 1 << 20) : 0;
  std::int64_t columns_ = 1;
  Integers starts_, rows_, accepted_, computed_, first_blocks_, last_blocks_, initial_blocks_;
  /// A state, and the tokens that end it.
  std::vector<std::pair<Tensor, Tensor>> writes_;
};

Results fused_causal_conv1d(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 2, 3);
  call.check_not_empty("x", x);
  const c10::SymInt width = x.sym_size(-1);
  call.require(width >= 64 && width <= 16384 && width % 16 == 0,
               "the last dimension of x must be a multiple of 16 from 64 to 16384, but got ",
               width);
  StatefulConv conv(call, x);
  constexpr const char* kWhen = "in this convolution, or refuses it";
  for (const char* name : {"bias", "initial_state_mode"}) report_ignored(call, name, kWhen);
  const bool activates = call.word("activation", {"None", "silu", "swish"}) != "None";
  if (activates) report_ignored(call, "activation", kWhen);
  if (call.integer_or("run_mode", 0) != 0) report_ignored(call, "run_mode", kWhen);

  const bool in_place = std::string_view(call.op()).ends_with("v2");
  const Tensor out =
      in_place ? x.clone(at::MemoryFormat::Contiguous) : mark_unwritten(call.empty_like(x));
  conv.run(out.flatten(0, -2));
  if (!in_place) return {out};
  x.copy_(out);
  return {};
}

const std::string kMasked = "Tensor input, Tensor weight, *, Tensor? mask=None) -> ";
const std::string kOptions =
    "*, Tensor? query_start_loc=None, Tensor? cache_indices=None, "
    "Tensor? initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None, "
    "str? activation='None', int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, "
    "int? max_query_len=-1, Tensor? num_computed_tokens=None, "
    "Tensor? block_idx_first_scheduled_token=None, Tensor? block_idx_last_scheduled_token=None, "
    "Tensor? initial_state_idx=None, int? block_size=128, str? conv_mode='default') -> ";

const Operators kOperators{
    {.schema = "npu_masked_causal_conv1d(" + kMasked + "Tensor",
     .run = masked_causal_conv1d,
     .gradient = Autodiff{},
     .chips = Chips::kOnly950},
    {.schema =
         "npu_masked_causal_conv1d_backward(Tensor grad_output, " + kMasked + "(Tensor, Tensor)",
     .run = masked_causal_conv1d,
     .chips = Chips::kOnly950},
    {.schema = "npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states, " +
               kOptions + "Tensor",
     .run = fused_causal_conv1d,
     .chips = Chips::kOnly950,
     .ignores = "max_query_len",
     .notes =
         "Rows that belong to no sequence, or to one whose slot is `pad_slot_id`, are unwritten. "
         "Upstream's document calls `bias`, `activation`, `initial_state_mode` and `run_mode` "
         "unsupported, so each is a hazard and has no effect."},
    {.schema = "npu_fused_causal_conv1d_v2(Tensor(a!) x, Tensor weight, Tensor(b!) conv_states, " +
               kOptions + "()",
     .run = fused_causal_conv1d,
     .chips = Chips::kOnly950,
     .ignores = "max_query_len",
     .notes = "The rows of a sequence whose slot is `pad_slot_id` keep their input."},
};

}  // namespace
}  // namespace foothill::npu::causal_conv1d_ops
