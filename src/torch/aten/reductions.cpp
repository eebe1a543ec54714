// Reductions whose shape or precision is not the CPU's on a chip.

#include <torch/library.h>

#include "torch/aten/in_float32.h"
#include "torch/device/fallback/fallback.h"
#include "torch/device/hazards/hazards.h"

namespace foothill::npu::aten_reductions {
namespace {

/// Without a `dim`, upstream flattens the input, and so keeps one dimension at most.
template <std::int64_t kKept>
void arg_reduce(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const bool loses_dimensions =
      arguments[1].isNone() && arguments[2].toBool() && arguments[0].toTensor().dim() != kKept;
  if (loses_dimensions) {
    report({"argument", op.operator_name().name,
            c10::str("without a dim, keepdim gives ", kKept, " dimensions on a chip"),
            "Reshape the result yourself."});
  }
  run_on_host(op, stack);
  if (loses_dimensions) stack->back() = stack->back().toTensor().view(c10::DimVector(kKept, 1));
}

/// Takes a `dtype` that is the input's own as None, so that the input can be widened.
void product(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType own = arguments.front().toTensor().scalar_type();
  c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
  const bool keeps_dtype =
      (dtype.isNone() || dtype.toScalarType() == own) &&
      (!arguments.back().isTensor() || arguments.back().toTensor().dtype() == own);
  if (!c10::isReducedFloatingType(own) || !keeps_dtype) return run_on_host(op, stack);
  dtype = c10::IValue();
  run_in_float32(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"prod", "prod.dim_int", "prod.int_out"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&product>());
  }
  m.impl("argmax", torch::CppFunction::makeFromBoxedFunction<&arg_reduce<1>>());
  m.impl("argmin", torch::CppFunction::makeFromBoxedFunction<&arg_reduce<0>>());
  // The fallback checks the device, which the composite does not.
  m.impl("mode.values", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace foothill::npu::aten_reductions
