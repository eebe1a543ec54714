#include "torch/ops/core/steps.h"

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu::serving {

at::Tensor wide_product(const at::Tensor& left, const at::Tensor& right) {
  c10::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  const at::Tensor sums = left.new_empty(sizes, left.is_floating_point() ? at::kFloat : at::kInt);
  if (left.size(-1) == 0) {
    sums.zero_();
  } else {
    multiply_stacks(MatrixStack(left), MatrixStack(right), sums);
  }
  return sums.to(at::kFloat);
}

at::Tensor normed(const at::Tensor& x, const at::Tensor& gamma, double epsilon) {
  return invoke("npu_rms_norm", {x.to(at::kFloat), gamma.to(at::kFloat), epsilon})[0].toTensor();
}

at::Tensor unzipped_rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const at::Tensor halves = x.unflatten(-1, {x.size(-1) / 2, 2}).transpose(-1, -2).flatten(-2);
  return invoke("npu_rotary_mul", {halves, cos, sin})[0].toTensor();
}

std::pair<at::Tensor, at::Tensor> merged(const at::Tensor& lse, const at::Tensor& outs) {
  const at::Tensor total = lse.logsumexp(0);
  // A part that saw no key may hold anything.
  const at::Tensor absent = lse.eq(kNothing).unsqueeze(-1);
  return {lse.sub(total).exp_().unsqueeze(-1).mul(outs).masked_fill_(absent, 0).sum(0), total};
}

std::vector<attention::Span> spans_of(const Call& call, const char* name,
                                      const std::vector<std::int64_t>& lengths,
                                      std::int64_t tokens) {
  std::vector<attention::Span> spans;
  std::int64_t first = 0;
  for (const std::int64_t length : lengths) {
    TORCH_CHECK(length >= 0 && length <= tokens - first, call.op(), ": ", name, " must hold ",
                "lengths that add up to at most ", tokens, " tokens, but got ",
                c10::IntArrayRef(lengths));
    spans.push_back({first, length});
    first += length;
  }
  return spans;
}

std::vector<attention::Span> padded_spans(const Call& call, const char* name, std::int64_t count,
                                          std::int64_t room) {
  std::vector<attention::Span> spans(count, {0, room});
  if (!call.given(name)) return spans;
  const std::vector<std::int64_t> lengths = call.integers(name, 0, room);
  check_same_count(call, name, lengths.size(), "the batch", spans.size());
  for (std::int64_t i = 0; i < count; ++i) spans[i].count = lengths[i];
  return spans;
}

void check_same_count(const Call& call, const char* one, std::size_t count, const char* other,
                      std::size_t other_count) {
  call.require(count == other_count, one, " and ", other,
               " must describe as many sequences, but got ", count, " and ", other_count);
}

}  // namespace foothill::npu::serving
