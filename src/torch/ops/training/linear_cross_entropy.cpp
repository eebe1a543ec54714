// A language model's last layer and its cross entropy, with the vocabulary cut among ranks.

#include "torch/ops/core/bits.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::linear_cross_entropy_ops {
namespace {

/// A tile's float32 logits take 1 MiB.
constexpr std::int64_t kTileSide = 512;

/// Cuts the rows of a matrix into bands, of which the last may be shorter.
std::vector<Band> tiles_of(const Tensor& matrix) {
  std::vector<Band> bands = equal_bands(matrix.size(0), kTileSide);
  if (!bands.empty()) bands.back().count = matrix.size(0) - bands.back().first;
  return bands;
}

/// `input` is [tokens, hidden], and `weight` this rank's part of the vocabulary, [words, hidden].
struct Linear {
  explicit Linear(const Call& call)
      : input(call.tensor("input", kHalves, 2)),
        weight(call.tensor("weight", {input.scalar_type()}, 2)) {
    call.shaped("weight", {}, {{weight.sym_size(0), input.sym_size(1)}});
    call.check_not_empty("weight", weight);
  }

  /// Rounded to the dtype of the input, as those that the caller can ask for are.
  Tensor logits(Band tokens, Band words) const {
    return rows_in(input, tokens).mm(rows_in(weight, words).t());
  }

  Tensor input, weight;
};

/// Where the tokens' targets lie in a tile.
struct TileTargets {
  TileTargets(const Tensor& targets, Band tokens, Band words) {
    const Tensor shifted = rows_in(targets, tokens).sub(words.first).unsqueeze(1);
    columns = shifted.clamp(0, words.count - 1);
    outside = columns.ne(shifted);
  }

  Tensor columns;  ///< Some column, where the target is outside.
  Tensor outside;
};

Results online_max_sum(const Call& call) {
  const Linear in(call);
  const c10::SymInt count = in.input.sym_size(0);
  const Tensor target = call.shaped("target", kIndices, {{count}});
  const std::int64_t first = call.integer("vocab_start_index", 0);
  const Tensor wide = target.to(at::kLong);
  const Tensor target_mask =
      wide.lt(first).logical_or(wide.gt(call.integer("vocab_end_index", first)));
  const Tensor masked_target = wide.sub(first).masked_fill(target_mask, 0);
  const Tensor max = call.empty({count}, at::kFloat);
  const Tensor sum = call.zeros({count}, at::kFloat);
  const Tensor predicted = call.zeros({count}, at::kFloat);
  const Tensor kept = call.flag("return_logits")
                          ? call.empty({count, in.weight.sym_size(0)}, in.input.scalar_type())
                          : Tensor();
  const Tensor bits = pack_bits(target_mask, /*filler=*/true);
  Results results{max, sum, predicted, bits, masked_target.to(target.scalar_type()), kept};
  if (!call.has_values()) return results;

  call.check_range("target - vocab_start_index", integers_of(masked_target), 0,
                   in.weight.size(0) - 1);
  // Finite, so that a tile of -inf adds nothing and makes no NaN.
  max.fill_(std::numeric_limits<float>::lowest());
  for (const Band words : tiles_of(in.weight)) {
    for (const Band tokens : tiles_of(in.input)) {
      const Tensor logits = in.logits(tokens, words).to(at::kFloat);
      if (kept.defined()) rows_in(kept, tokens).narrow(1, words.first, words.count).copy_(logits);
      const TileTargets targets(masked_target, tokens, words);
      rows_in(predicted, tokens)
          .add_(logits.gather(1, targets.columns).masked_fill_(targets.outside, 0).squeeze(1));
      const Tensor old_max = rows_in(max, tokens);
      const Tensor new_max = old_max.maximum(logits.amax(1));
      rows_in(sum, tokens)
          .mul_(old_max.sub(new_max).exp_())
          .add_(logits.sub_(new_max.unsqueeze(1)).exp_().sum(1));
      old_max.copy_(new_max);
    }
  }
  predicted.sub_(max).masked_fill_(target_mask, 0);
  return results;
}

/// A statistic of the softmax over the whole vocabulary, as a column.
Tensor statistic(const Call& call, const char* name, const c10::SymInt& tokens) {
  call.needed(name);
  return call.shaped(name, {at::kFloat}, {{tokens}}).unsqueeze(1);
}

Results loss_with_max_sum(const Call& call) {
  const Tensor max = call.tensor("logits_max", {at::kFloat}, 1);
  const Tensor sum = call.like("sum_exp_logits", max);
  const Tensor predicted = call.like("predicted_logits", max);
  const Tensor logits = call.tensor("vocab_parallel_logits", kFloats, 2);
  const Tensor loss = sum.log().sub(predicted);
  if (!logits.defined()) return {loss, Tensor()};
  const Tensor shifted = logits.contiguous().sub(statistic(call, "logits_max", logits.sym_size(0)));
  return {loss, shifted.exp_().div_(sum.unsqueeze(1))};
}

Results loss_with_max_sum_backward(const Call& call) {
  const Linear in(call);
  const c10::SymInt count = in.input.sym_size(0);
  const c10::SymInt vocabulary = in.weight.sym_size(0);
  call.require(vocabulary >= 128, "weight must have at least 128 rows, but got ", vocabulary);
  const Tensor grad = call.shaped("grad", {at::kFloat}, {{count}}).unsqueeze(1);
  const Tensor mask = call.tensor("target_mask", {at::kByte}, 1);
  call.require(mask.sym_numel() * 8 >= count, "target_mask must have a bit for each of ", count,
               " tokens, but got ", mask.sym_numel(), " bytes");
  call.shaped("masked_target", kIndices, {{count}});
  const Tensor target = call.indices("masked_target", 0, vocabulary - 1);
  const Tensor kept = call.shaped("softmax", {at::kFloat}, {{count, vocabulary}});
  const Tensor max = kept.defined() ? Tensor() : statistic(call, "logits_max", count);
  const Tensor sum = kept.defined() ? Tensor() : statistic(call, "sum_exp_logits", count);
  const Tensor of_weight = call.empty_like(in.weight);
  if (!call.has_values()) return {call.empty_like(in.input), of_weight};

  const auto probabilities = [&](Band tokens, Band words) {
    if (kept.defined())
      return dense_copy(rows_in(kept.narrow(1, words.first, words.count), tokens));
    const Tensor logits = in.logits(tokens, words).to(at::kFloat);
    return logits.sub_(rows_in(max, tokens)).exp_().div_(rows_in(sum, tokens));
  };
  const Tensor at_target = unpack_bits(mask, count).to(at::kFloat).sub(1).unsqueeze(1);
  const Tensor of_input = call.zeros(in.input.sym_sizes(), at::kFloat);
  for (const Band words : tiles_of(in.weight)) {
    const Tensor weight = rows_in(in.weight, words).to(at::kFloat);
    const Tensor sums = call.zeros(weight.sym_sizes(), at::kFloat);
    for (const Band tokens : tiles_of(in.input)) {
      const TileTargets targets(target, tokens, words);
      const Tensor minus_one_hot = rows_in(at_target, tokens).masked_fill(targets.outside, 0);
      const Tensor of_logits = probabilities(tokens, words);
      of_logits.scatter_add_(1, targets.columns, minus_one_hot).mul_(rows_in(grad, tokens));
      rows_in(of_input, tokens).add_(of_logits.mm(weight));
      sums.add_(of_logits.t().mm(rows_in(in.input, tokens).to(at::kFloat)));
    }
    rows_in(of_weight, words).copy_(sums);
  }
  return {of_input.to(in.input.scalar_type()), of_weight};
}

const Operators kOperators{
    {.schema = "npu_fused_linear_online_max_sum(Tensor input, Tensor weight, Tensor target, "
               "int vocab_start_index, int vocab_end_index, bool return_logits=False) -> "
               "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     .run = online_max_sum,
     .tuned = true,
     .notes = "Without `return_logits`, this and its backward operator hold one tile of 512 by 512 "
              "logits at a time. It is inferred that a byte of `target_mask` holds eight flags, "
              "the first in its lowest bit."},
    {.schema = "npu_fused_cross_entropy_loss_with_max_sum(Tensor logits_max, "
               "Tensor sum_exp_logits, Tensor predicted_logits, *, float? label_smoothing=0.0, "
               "Tensor? input=None, Tensor? weight=None, Tensor? vocab_parallel_logits=None) -> "
               "(Tensor, Tensor)",
     .run = loss_with_max_sum,
     .lacks = "label_smoothing, input, weight"},
    {.schema = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward(Tensor grad, "
               "Tensor input, Tensor weight, Tensor target_mask, Tensor masked_target, "
               "float label_smoothing=0.0, Tensor? logits_max=None, Tensor? sum_exp_logits=None, "
               "Tensor? softmax=None) -> (Tensor, Tensor)",
     .run = loss_with_max_sum_backward,
     .tuned = true,
     .lacks = "label_smoothing"},
};

}  // namespace
}  // namespace foothill::npu::linear_cross_entropy_ops
