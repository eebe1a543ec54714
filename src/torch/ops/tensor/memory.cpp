// Copying and prefetching a tensor's memory.

#include "torch/ops/core/operator.h"

namespace foothill::npu::memory_ops {
namespace {

Results copy_memory(const Call& call) {
  const Tensor self = call.tensor("self");
  self.copy_(call.like("src", self));
  return {};
}

Results prefetch(const Call& call) {
  const Tensor self = call.tensor("self");
  call.tensor("dependency");
  call.integer("max_size", 1);
  const std::int64_t offset = call.integer("offset", 0);
  const c10::SymInt size = self.sym_numel() * self.element_size();
  call.require(offset < size, "offset must be less than the ", size, " bytes of self, but got ",
               offset);
  return {};
}

const Operators kOperators{
    {.schema = "copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
     .run = copy_memory,
     .ignores = "non_blocking"},
    {.schema = "npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
     .run = prefetch,
     .notes = "It is a hint for the chip's cache, so here it only checks its arguments."},
};

}  // namespace
}  // namespace foothill::npu::memory_ops
