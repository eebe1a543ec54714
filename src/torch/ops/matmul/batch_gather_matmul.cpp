// Operators that choose rows by index: of embeddings, and of LoRA weights.

#include <algorithm>

#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"
#include "torch/ops/matmul/float32_matmul.h"

namespace foothill::npu::indexed_rows {
namespace {

Results gather_sparse_index(const Call& call) {
  call.tensor("input", {}, 1, 8);
  const Tensor input = call.tensor("input");
  call.tensor("index", {}, 0, std::min<std::int64_t>(7, 9 - input.dim()));
  const Tensor index = call.indices("index", 0, input.sym_size(0) - 1);
  c10::SymDimVector sizes(index.sym_sizes());
  sizes.append(input.sym_sizes().begin() + 1, input.sym_sizes().end());
  return {input.index_select(0, index.flatten()).reshape_symint(sizes)};
}

Results gather_sparse_index_backward(const Call& call) {
  const Tensor gradient = call.tensor("grad", kFloats);
  const Integers sizes = call.integers("self_sizes", 0, std::numeric_limits<std::int32_t>::max());
  call.require(!sizes.empty(), "self_sizes must have a dimension, but got none");
  const Tensor index = call.indices("index", 0, sizes[0] - 1);
  c10::SymDimVector expected(index.sym_sizes());
  expected.append(sizes.begin() + 1, sizes.end());
  call.shaped("grad", {}, {expected});
  expected.assign(sizes.begin(), sizes.end());
  const Tensor sums = call.zeros(expected, at::kFloat);
  expected[0] = index.sym_numel();
  return {sums.index_add_(0, index.flatten(), gradient.to(at::kFloat).reshape_symint(expected))
              .to(gradient.scalar_type())};
}

/// Adds to each row of self its own adapter's `scale * B A x`. An index of -1 is no adapter.
Results batch_gather_matmul(const Call& call) {
  const Tensor y = call.tensor("self", {at::kHalf}, 2);
  const Tensor x = call.tensor("x", {at::kHalf}, 2);
  const Tensor b = call.tensor("weight_b", {at::kHalf}, 4);
  call.check_not_empty("weight_b", b);
  const Tensor a = call.shaped("weight_a", {at::kHalf},
                               {{b.sym_size(0), b.sym_size(1), b.sym_size(3), x.sym_size(1)}});
  call.shaped("x", {}, {{y.sym_size(0), a.defined() ? x.sym_size(1) : b.sym_size(3)}});
  call.shaped("indices", {at::kInt}, {{y.sym_size(0)}});
  TORCH_CHECK(x.sym_size(1) % 16 == 0 && b.sym_size(2) % 16 == 0, call.op(),
              ": the rows of x and of ", "the update must be multiples of 16 long, but got ",
              x.sym_size(1), " and ", b.sym_size(2));
  const std::int64_t layer =
      call.integer("layer_idx", 0, b.sym_size(1).guard_int(__FILE__, __LINE__) - 1);
  const std::int64_t columns = y.sym_size(1).guard_int(__FILE__, __LINE__);
  const std::int64_t first = call.integer("y_offset", 0, columns);
  const std::int64_t count =
      call.integer("y_slice_size") == -1 ? columns : call.integer("y_slice_size");
  TORCH_CHECK(b.sym_size(2) == count && count <= columns - first, call.op(), ": y_slice_size must ",
              "be the ", b.sym_size(2), " rows of weight_b and fit in the ", columns - first,
              " columns of self from y_offset on, but got ", count);
  if (!call.has_values()) return {};

  const Integers adapters = call.integers("indices", -1, b.size(0) - 1);
  Integers used = adapters;
  std::ranges::sort(used);
  used.erase(std::unique(used.begin(), used.end()), used.end());
  const Tensor slice = y.narrow(1, first, count);
  for (const std::int64_t adapter : used) {
    if (adapter < 0) continue;
    const Tensor rows = call.tensor("indices").eq(adapter).nonzero().squeeze(1);
    Tensor update = x.index_select(0, rows);
    if (a.defined()) update = float32_matmul(update, a[adapter][layer].t());
    update = float32_matmul(update, b[adapter][layer].t().to(update.scalar_type()));
    slice.index_copy_(
        0, rows, update.mul_(call.real("scale")).add_(slice.index_select(0, rows)).to(at::kHalf));
  }
  return {};
}

const Operators kIndexedRows{
    {.schema = "npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
     .run = gather_sparse_index,
     .gradient = Autodiff{}},
    {.schema = "npu_gather_sparse_index_backward(Tensor grad, SymInt[] self_sizes, Tensor index) "
               "-> Tensor",
     .run = gather_sparse_index_backward},
    // Upstream writes self in both forms, though the schema of the first does not say so.
    {.schema = "npu_batch_gather_matmul(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor "
               "indices, Tensor? weight_a=None, int layer_idx=0, float scale=1e-3, int y_offset=0, "
               "int y_slice_size=-1) -> Tensor(a!)",
     .run = batch_gather_matmul},
    {.schema = "npu_batch_gather_matmul_(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor "
               "indices, Tensor? weight_a=None, int layer_idx=0, float scale=1e-3, int y_offset=0, "
               "int y_slice_size=-1) -> Tensor(a!)",
     .run = batch_gather_matmul},
};

}  // namespace
}  // namespace foothill::npu::indexed_rows
