// Indexing operators that take more dtypes and devices on a chip than on the CPU.

#include <torch/library.h>

#include <span>

#include "torch/device/fallback/fallback.h"
#include "torch/device/runtime/ivalues.h"

namespace foothill::npu::aten_indexing {
namespace {

/// Whether the arguments of an index_put fill one mask with one value, as masked_fill does.
bool fills_a_mask(std::span<const c10::IValue> arguments) {
  int masks = 0;
  int others = 0;
  for_each_tensor(arguments[1], [&](const at::Tensor& index) {
    ++(index.scalar_type() == at::kBool || index.scalar_type() == at::kByte ? masks : others);
  });
  return masks == 1 && others == 0 && arguments[2].toTensor().numel() == 1 &&
         !arguments[3].toBool();
}

/// A mask may be filled from another dtype, and a CPU tensor be written through indices that are on
/// the device.
void index_put(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  if (arguments[2].toTensor().scalar_type() != dtype && fills_a_mask(arguments)) {
    arguments[2] = arguments[2].toTensor().to(dtype);
  }
  if (!arguments[0].toTensor().is_cpu() || !arguments[2].toTensor().is_cpu()) {
    return run_on_host(op, stack);
  }
  arguments[1] = map_tensors(arguments[1], [](const at::Tensor& index) { return index.cpu(); });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

/// The chip takes int32 classes too, and answers in their dtype.
void one_hot(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& classes = arguments_of(op, stack).front();
  if (classes.toTensor().scalar_type() != at::kInt) return run_on_host(op, stack);
  classes = classes.toTensor().to(at::kLong);
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(at::kInt);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("one_hot", torch::CppFunction::makeFromBoxedFunction<&one_hot>());
  for (const char* name : {"_index_put_impl_", "index_put"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&index_put>());
  }
}

}  // namespace foothill::npu::aten_indexing
