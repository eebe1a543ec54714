// Looks up the rows of an embedding table.

#include "torch/ops/core/operator.h"
#include "torch/ops/core/shapes.h"

namespace foothill::npu::gather_sparse_index_ops {
namespace {

Results forward(const Call& call) {
  const Tensor input = call.tensor("input", {}, 1, kMaxRank);
  call.tensor("index", {}, 0, std::min(kMaxRank - 1, kMaxRank + 1 - input.dim()));
  const Tensor index = call.indices("index", 0, input.sym_size(0) - 1);
  const c10::SymDimVector sizes = joined_sizes(index.sym_sizes(), input.sym_sizes().slice(1));
  return {input.index_select(0, index.flatten()).reshape_symint(sizes)};
}

Results backward(const Call& call) {
  const Integers given = call.integers("self_sizes", 0, kMaxInt32);
  call.require(!given.empty(), "self_sizes must have a dimension, but got none");
  const c10::SymIntArrayRef sizes = c10::fromIntArrayRefSlow(given);
  const Tensor index = call.indices("index", 0, sizes[0] - 1);
  const Tensor dy = call.shaped("grad", kFloats, {joined_sizes(index.sym_sizes(), sizes.slice(1))});
  const Tensor rows =
      dy.to(at::kFloat).reshape_symint(joined_sizes({index.sym_numel()}, sizes.slice(1)));
  return {call.zeros(sizes, at::kFloat).index_add_(0, index.flatten(), rows).to(dy.scalar_type())};
}

const Operators kOperators{
    {.schema = "npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
     .run = forward,
     .gradient = Autodiff{}},
    {.schema = "npu_gather_sparse_index_backward(Tensor grad, SymInt[] self_sizes, Tensor index) "
               "-> Tensor",
     .run = backward},
};

}  // namespace
}  // namespace foothill::npu::gather_sparse_index_ops
