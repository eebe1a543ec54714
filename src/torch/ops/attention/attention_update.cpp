// Operators that join the results of attention over parts of the keys.

#include <ATen/ops/stack.h>

#include "torch/ops/attention/attention_update.h"
#include "torch/ops/attention/problem.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::attention {

std::pair<Tensor, Tensor> merge_parts(const Tensor& lse, const Tensor& outs) {
  const Tensor total = lse.logsumexp(0);
  // A part that saw no key may hold anything.
  const Tensor absent = lse.eq(-INFINITY).unsqueeze(-1);
  return {lse.sub(total).exp_().unsqueeze(-1).mul(outs).masked_fill_(absent, 0).sum(0), total};
}

namespace {

Results attention_update(const Call& call) {
  const Tensors lse = call.tensors("lse", {at::kFloat});
  const Tensors outs = call.tensors("local_out", kFloats);
  call.require(!lse.empty() && lse.size() <= 16 && lse.size() == outs.size(),
               "lse and local_out must both hold 1 to 16 tensors, and as many, but got ",
               lse.size(), " and ", outs.size());
  const Tensor& first = outs[0];
  call.check_rank("local_out", first, 2, 2);
  const c10::SymInt width = first.sym_size(1);
  call.require(width >= 8 && width <= 512 && width % 8 == 0,
               "the last dimension of local_out must be a multiple of 8 from 8 to 512, but got ",
               width);
  for (std::size_t i = 0; i < outs.size(); ++i) {
    call.check_tensor("local_out", outs[i], {first.scalar_type()});
    call.check_shape("local_out", outs[i], {first.sym_sizes()});
    call.check_shape("lse", lse[i], {{first.sym_size(0)}});
  }
  const bool returns_lse = call.mode("update_type", {0, 1}) == 1;
  const auto [out, total] = merge_parts(at::stack(lse), at::stack(outs));
  return {out.to(first.scalar_type()).contiguous(), returns_lse ? total : Tensor()};
}

/// npu_fusion_attention keeps the statistics of each packed sequence head by head.
Tensor token_by_token(const Call& call, const Tensor& statistics) {
  Tensor reordered = statistics.new_empty(statistics.sizes());
  for (const auto [first, count] : packed_spans(call, "actual_seq_qlen", statistics.size(0))) {
    const Tensor by_head = statistics.narrow(0, first, count).reshape({statistics.size(1), count});
    reordered.narrow(0, first, count).copy_(by_head.t());
  }
  return reordered;
}

Results ring_attention_update(const Call& call) {
  const bool packed = call.word("input_layout", {"SBH", "TND"}) == "TND";
  const bool by_token = call.word("input_softmax_layout", {"", "SBH", "TND"}) == "TND";
  const Tensor previous = call.tensor("prev_attn_out", kFloats, 3);
  const Tensor current = call.like("cur_attn_out", previous);
  const c10::SymInt heads = call.tensor("prev_softmax_max", {}, packed ? 3 : 4).sym_size(1);
  call.require(packed || (heads > 0 && previous.sym_size(2) % heads == 0),
               "the last dimension of prev_attn_out must divide into the ", heads,
               " heads of prev_softmax_max, but got shape ", previous.sym_sizes());
  call.require(packed || !by_token,
               "input_softmax_layout 'TND' needs input_layout 'TND', but got 'SBH'");
  const c10::SymDimVector sizes =
      packed ? c10::SymDimVector{previous.sym_size(0), previous.sym_size(1), kRepeats}
             : c10::SymDimVector{previous.sym_size(1), heads, previous.sym_size(0), kRepeats};
  const auto both = [&](const char* one, const char* other) {
    return at::stack(
        {call.shaped(one, {at::kFloat}, {sizes}), call.shaped(other, {at::kFloat}, {sizes})});
  };
  const Tensor maxima = both("prev_softmax_max", "cur_softmax_max");
  const Tensor sums = both("prev_softmax_sum", "cur_softmax_sum");
  if (packed) call.needed("actual_seq_qlen", {at::kLong});
  const Tensor out = call.empty_like(previous);
  const Tensor max = maxima.amax(0);
  const Tensor sum = maxima.sub(max).exp_().mul_(sums).masked_fill_(sums.eq(0), 0).sum(0);
  if (!call.has_values()) return {out, max, sum};

  Tensor lse = maxima.select(-1, 0).add(sums.select(-1, 0).log());
  Tensor outs = at::stack({previous, current});
  if (!packed) {
    lse = lse.permute({0, 3, 1, 2});
    outs = outs.unflatten(3, {lse.size(3), outs.size(3) / lse.size(3)});
  } else if (!by_token) {
    lse = at::stack({token_by_token(call, lse[0]), token_by_token(call, lse[1])});
  }
  return {out.copy_(merge_parts(lse, outs).first.reshape(out.sizes())), max, sum};
}

const Operators kOperators{
    {.schema = "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> "
               "(Tensor, Tensor)",
     .run = attention_update},
    {.schema = "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, "
               "Tensor prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, "
               "Tensor cur_softmax_sum, *, Tensor? actual_seq_qlen=None, str input_layout='SBH', "
               "str input_softmax_layout='') -> (Tensor, Tensor, Tensor)",
     .run = ring_attention_update,
     .notes = "With `input_layout='TND'` and no `input_softmax_layout`, it reads the maxima and "
              "sums in the order in which `npu_fusion_attention` writes them (inferred)."},
};

}  // namespace
}  // namespace foothill::npu::attention
