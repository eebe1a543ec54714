// Random numbers that upstream draws outside PyTorch's own operators.

#include <cmath>

#include "torch/ops/core/operator.h"

namespace foothill::npu::sim_exponential_ops {
namespace {

Results sim_exponential(const Call& call) {
  const Tensor self = call.tensor("self", kFloats, 0, kMaxRank);
  const double rate = call.real("lambd");
  call.require(rate > 0, "it expects lambd > 0.0, but found lambd=", rate);
  if (std::isinf(rate)) {
    self.zero_();
  } else if (call.has_values()) {
    self.exponential_(rate, call["generator"].toOptional<at::Generator>());
  }
  return {};
}

const Operators kOperators{
    {.schema = "npu_sim_exponential_(Tensor(a!) self, float lambd=1, *, Generator? generator=None) "
               "-> Tensor(a!)",
     .run = sim_exponential,
     .seeded = true},
};

}  // namespace
}  // namespace foothill::npu::sim_exponential_ops
