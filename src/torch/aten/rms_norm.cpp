// PyTorch's RMSNorm, which it makes of six passes in float32. Autograd and tracing still see those.

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <span>
#include <utility>

#include "torch/device/fallback/fallback.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/strided_arrays.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::aten_rms_norm {
namespace {

bool is_only_values(const at::Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && tensor.is_privateuseone() &&
         is_strided_array(tensor) && !(tensor.requires_grad() && c10::GradMode::is_enabled()) &&
         !tensor._fw_grad(0).defined();
}

/// Takes the arguments `input, normalized_shape, weight, eps`.
bool suits_kernel(std::span<const c10::IValue> arguments) {
  if (!arguments[1].isIntList() || !arguments[2].isTensor() || arguments[3].isNone()) return false;
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& weight = arguments[2].toTensor();
  return weight.defined() && is_only_values(x) && is_only_values(weight) &&
         is_16_bit_float(x.scalar_type()) && weight.dtype() == x.dtype() &&
         weight.device() == x.device() && x.is_contiguous() && x.dim() > 0 && weight.dim() == 1 &&
         weight.sizes().equals(arguments[1].toDimVector()) && x.size(-1) == weight.size(0);
}

void rms_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  if (!suits_kernel(arguments)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  const CompositeScope parts("aten::rms_norm");
  c10::IValue y = invoke("npu_rms_norm", {arguments[0], arguments[2], arguments[3]}).front();
  torch::jit::drop(*stack, arguments.size());
  stack->push_back(std::move(y));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("rms_norm", torch::CppFunction::makeFromBoxedFunction<&rms_norm>());
}

}  // namespace foothill::npu::aten_rms_norm
