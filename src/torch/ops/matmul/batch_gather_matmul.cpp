// LoRA: adds to each row of self its own adapter's `scale * B A x`. An index of -1 is no adapter.

#include <set>

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/float32_matmul.h"

namespace foothill::npu::batch_gather_matmul_ops {
namespace {

Results batch_gather_matmul(const Call& call) {
  const Tensor y = call.tensor("self", {at::kHalf}, 2);
  const Tensor x = call.tensor("x", {at::kHalf}, 2);
  const Tensor b = call.tensor("weight_b", {at::kHalf}, 4);
  call.check_not_empty("weight_b", b);
  const Tensor a = call.shaped("weight_a", {at::kHalf},
                               {{b.sym_size(0), b.sym_size(1), b.sym_size(3), x.sym_size(1)}});
  call.shaped("x", {}, {{y.sym_size(0), a.defined() ? x.sym_size(1) : b.sym_size(3)}});
  const Tensor indices = call.shaped("indices", {at::kInt}, {{y.sym_size(0)}});
  call.require(x.sym_size(1) % 16 == 0 && b.sym_size(2) % 16 == 0,
               "the rows of x and of the update must be multiples of 16 long, but got ",
               x.sym_size(1), " and ", b.sym_size(2));
  const std::int64_t layer =
      call.integer("layer_idx", 0, b.sym_size(1).guard_int(__FILE__, __LINE__) - 1);
  const std::int64_t columns = y.sym_size(1).guard_int(__FILE__, __LINE__);
  const std::int64_t first = call.integer("y_offset", 0, columns);
  const std::int64_t given = call.integer("y_slice_size");
  const std::int64_t count = given == -1 ? columns : given;
  call.require(b.sym_size(2) == count && count <= columns - first, "y_slice_size must be the ",
               b.sym_size(2), " rows of weight_b and fit in the ", columns - first,
               " columns of self from y_offset on, but got ", count);
  const double scale = call.real("scale");
  if (!call.has_values()) return {};

  const Integers adapters = call.integers("indices", -1, b.size(0) - 1);
  const Tensor slice = y.narrow(1, first, count);
  for (const std::int64_t adapter : std::set(adapters.begin(), adapters.end())) {
    if (adapter < 0) continue;
    const Tensor rows = indices.eq(adapter).nonzero().squeeze(1);
    Tensor update = x.index_select(0, rows);
    if (a.defined()) update = float32_matmul(update, a[adapter][layer].t());
    update = float32_matmul(update, b[adapter][layer].t().to(update.scalar_type()));
    slice.index_copy_(0, rows, update.mul_(scale).add_(slice.index_select(0, rows)).to(at::kHalf));
  }
  return {};
}

const std::string kArguments =
    "(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None, "
    "int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor(a!)";

const Operators kOperators{
    {.schema = "npu_batch_gather_matmul" + kArguments,
     .run = batch_gather_matmul,
     .notes = "It writes `self`, as upstream's does, though only Foothill's schema says so."},
    {.schema = "npu_batch_gather_matmul_" + kArguments, .run = batch_gather_matmul},
};

}  // namespace
}  // namespace foothill::npu::batch_gather_matmul_ops
