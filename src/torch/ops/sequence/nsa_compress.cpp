// The compression of native sparse attention (NSA): a weighted sum over each block of tokens.

#include <ATen/ops/cat.h>

#include "torch/ops/attention/problem.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/core/shapes.h"
#include "torch/ops/kv_cache/pages.h"
#include "torch/ops/sequence/sliding_windows.h"

namespace foothill::npu::nsa_compress_ops {
namespace {

struct Operands {
  /// The tokens and the windows of each packed sequence that holds a window.
  std::vector<std::pair<attention::Span, SlidingWindows>> sequences() const {
    std::vector<std::pair<attention::Span, SlidingWindows>> found;
    for (const auto span : attention::packed_spans(call, "actual_seq_len", input.sym_size(0))) {
      if (span.count >= size) found.push_back({span, {(span.count - size) / stride + 1, stride}});
    }
    return found;
  }

  const Call& call;
  std::int64_t size = call.integer("compress_block_size", 1, 1 << 20);
  std::int64_t stride = call.integer("compress_stride", 1, size);
  Tensor input = call.tensor("input", kHalves, call.has("cache") ? 4 : 3);
  c10::ScalarType dtype = input.scalar_type();
  Tensor weight =
      call.shaped("weight", {dtype}, {{size, input.sym_size(-2)}}).to(at::kFloat).unsqueeze(2);
};

Results forward(const Call& call) {
  const Operands in{call};
  const Tensor x = in.input.to(at::kFloat);
  Tensors parts{x.slice(0, 0, 0)};
  for (const auto& [span, windows] : in.sequences()) {
    parts.push_back(windows.sums(x.narrow(0, span.first, span.count), in.weight));
  }
  return {at::cat(parts).to(in.dtype).contiguous()};
}

Results backward(const Call& call) {
  const Operands in{call};
  const auto sequences = in.sequences();
  c10::SymInt count = 0;
  for (const auto& [span, windows] : sequences) count += windows.count;
  const Tensor x = in.input.to(at::kFloat);
  Tensor dy =
      call.shaped("grad", {in.dtype}, {{count, x.sym_size(1), x.sym_size(2)}}).to(at::kFloat);
  const Tensor dx = call.zeros(x.sym_sizes(), at::kFloat);
  const Tensor dw = call.zeros(in.weight.sym_sizes(), at::kFloat);
  for (const auto& [span, windows] : sequences) {
    windows.add_gradients(dy.slice_symint(0, 0, windows.count), x.narrow(0, span.first, span.count),
                          in.weight, dx.narrow(0, span.first, span.count), dw);
    dy = dy.slice_symint(0, windows.count);
  }
  return {dx.to(in.dtype), dw.squeeze(2).to(in.dtype)};
}

/// Compresses the last tokens of each paged sequence, if a window ends with them.
Results infer(const Call& call) {
  const Operands in{call};
  const Tensor& pages = in.input;
  const c10::SymIntArrayRef row = pages.sym_sizes().slice(2);
  call.check_shape("input", pages,
                   {replace_last(pages, 3, {call.integer("page_block_size", 1), row[0], row[1]})});
  const Tensor cache = call.tensor("cache", {in.dtype}, 3);
  call.check_shape("cache", cache, {replace_last(cache, 2, row)});
  const Integers lengths = call.integers("actual_seq_len", 0);
  const Tensor mapping = call.shaped("slot_mapping", {at::kInt}, {{std::ssize(lengths)}});
  const BlockTable table(call, "block_table", pages, std::ssize(lengths));
  if (!call.has_values()) return {};

  const Integers slots = integers_of(mapping);
  Integers targets, sources;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    const std::int64_t first = lengths[i] - in.size;
    if (first < 0 || first % in.stride != 0) continue;
    targets.push_back(slots[i]);
    for (std::int64_t j = first; j < lengths[i]; ++j) sources.push_back(table.slot(i, j));
  }
  call.check_range("slot_mapping", targets, kNoSlot, cache.size(0) - 1);
  const SlidingWindows windows{std::ssize(targets), in.size};
  const Tensor sums = windows.sums(load_rows(pages, sources).to(at::kFloat), in.weight);
  store_rows(cache.unsqueeze(0), targets, sums.to(in.dtype));
  return {};
}

const std::string kArguments =
    "Tensor input, Tensor weight, int compress_block_size, int compress_stride, *, "
    "int[]? actual_seq_len=None) -> ";

const Operators kOperators{
    {.schema = "npu_nsa_compress(" + kArguments + "Tensor", .run = forward, .gradient = Autodiff{}},
    {.schema = "npu_nsa_compress_grad(Tensor grad, " + kArguments + "(Tensor, Tensor)",
     .run = backward},
    {.schema =
         "npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, "
         "int compress_block_size, int compress_stride, int page_block_size, *, "
         "Tensor? block_table=None, int[]? actual_seq_len=None, Tensor(a!) cache) -> Tensor(a!)",
     .run = infer},
};

}  // namespace
}  // namespace foothill::npu::nsa_compress_ops
