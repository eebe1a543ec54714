// Softmax from half precision to float32, which autocast asks for off the CPU.

#include <torch/library.h>

#include "torch/device/fallback/direct.h"
#include "torch/device/fallback/fallback.h"

namespace foothill::npu::aten_softmax {
namespace {

/// The CPU refuses the last argument, half_to_float.
void softmax(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  if (arguments[2].toBool() && c10::isReducedFloatingType(arguments[0].toTensor().scalar_type())) {
    if (run_direct_if_narrow(op, stack)) return;
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  }
  run_on_host(op, stack);
}

/// After half_to_float the gradient is float32, and the last argument the dtype to round it to.
void softmax_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType input_dtype = arguments[3].toScalarType();
  arguments[3] = arguments[0].toTensor().scalar_type();
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(input_dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"_softmax", "_log_softmax"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&softmax>());
  }
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&softmax_backward>());
  }
}

}  // namespace foothill::npu::aten_softmax
