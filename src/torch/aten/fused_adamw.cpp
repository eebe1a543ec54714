// The kernel of torch.optim.AdamW with fused=True.

#include <torch/library.h>

#include "torch/device/fallback/fallback.h"
#include "torch/device/hazards/hazards.h"

namespace foothill::npu::aten_fused_adamw {
namespace {

/// Upstream never reads the last two arguments, by which a GradScaler unscales and skips a step.
void fused_adamw(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& argument : arguments_of(op, stack).last(2)) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    report({"argument", op.operator_name().name,
            "a chip ignores grad_scale and found_inf, so it neither unscales nor skips a step",
            "Use a GradScaler with an optimiser without fused=True."});
    argument = c10::IValue();
  }
  run_on_host(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_adamw_", torch::CppFunction::makeFromBoxedFunction<&fused_adamw>());
}

}  // namespace foothill::npu::aten_fused_adamw
