// ATen operators whose own bodies look at the device, and would fail or go astray on an npu.

#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include <tuple>

#include "torch/device/fallback.h"
#include "torch/device/ivalues.h"

namespace foothill::npu {
namespace {

/// The CPU keeps channels-last, but the chip does not, and fake tensors predict as much.
void convolution(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack);
  for (auto result = stack->end() - std::ssize(op.schema().returns()); result != stack->end();
       ++result) {
    *result = map_tensors(*result, [](const at::Tensor& made) { return made.contiguous(); });
  }
}

/// The CPU kernel takes no generator, so it would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                           std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&convolution>());
  }
  for (const char* name : {"mode.values", "one_hot"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  m.impl("native_dropout", TORCH_FN(dropout));
}

}  // namespace foothill::npu
