// Dropout by the npu's own generator.

#include <torch/library.h>

#include <tuple>

namespace foothill::npu::aten_dropout {
namespace {

using at::Tensor;

/// The CPU kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  const Tensor mask = input.new_empty(input.sizes(), at::kBool);
  if (!train.value_or(true)) return {input.clone(c10::MemoryFormat::Contiguous), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

Tensor masked_scale(const Tensor& self, const Tensor& mask, double scale) {
  return self.mul(mask.to(at::kBool)).mul_(scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_dropout", TORCH_FN(dropout));
  m.impl("_masked_scale", TORCH_FN(masked_scale));
}

}  // namespace foothill::npu::aten_dropout
