// Losses whose dtypes or gradients are not the CPU's on a chip.

#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "torch/aten/in_float32.h"
#include "torch/device/fallback/fallback.h"
#include "torch/device/fallback/widening.h"
#include "torch/device/hazards/hazards.h"

namespace foothill::npu::aten_loss {
namespace {

/// The loss has the target's dtype, so half-precision logits need not make it overflow.
void logits_loss(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::ScalarType dtype = arguments_of(op, stack)[1].toTensor().scalar_type();
  call_all_in_float32(op.schema(), stack, [&](torch::jit::Stack* wide) { run_on_host(op, wide); });
  stack->back() = stack->back().toTensor().to(dtype);
}

/// Upstream's derivative leaves the target out, and its tests need backward to run all the same.
void differentiable_logits_loss(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& target = arguments_of(op, stack)[1];
  if (c10::GradMode::is_enabled() && target.toTensor().requires_grad()) {
    report({"argument", op.operator_name().name, "a chip gives its target no gradient",
            "Detach the target, or write the loss with logsigmoid."});
    target = target.toTensor().detach();
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("binary_cross_entropy_with_logits",
         torch::CppFunction::makeFromBoxedFunction<&logits_loss>());
  for (const char* name : {"multilabel_margin_loss_forward", "nll_loss_forward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_float32>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("binary_cross_entropy_with_logits",
         torch::CppFunction::makeFromBoxedFunction<&differentiable_logits_loss>());
}

}  // namespace foothill::npu::aten_loss
