// ATen operators that the plain fallback would run differently from the chip.

#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include <span>
#include <tuple>

#include "torch/device/fallback.h"
#include "torch/device/ivalues.h"
#include "torch/device/widening.h"

namespace foothill::npu {
namespace {

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

/// The CPU keeps channels-last, but the chip does not, and fake tensors predict as much.
void convolution(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    result = map_tensors(result, [](const at::Tensor& made) { return made.contiguous(); });
  }
}

/// For gradients of parameters, which are sums over the batch. The CPU kernels keep those sums in
/// half precision, where they soon stop growing; the chip keeps them in float32.
template <auto kKernel>
void summed_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType dtype = arguments.front().toTensor().scalar_type();
  const auto weight = op.schema().argumentIndexWithName("weight");
  const bool is_mixed = weight && arguments[*weight].isTensor() &&
                        arguments[*weight].toTensor().defined() &&
                        arguments[*weight].toTensor().scalar_type() != dtype;
  if (!c10::isReducedFloatingType(dtype) || is_mixed) return kKernel(op, stack);
  call_in_float32(op.schema(), dtype, stack, [&](torch::jit::Stack* wide) { kKernel(op, wide); });
}

/// A CPU tensor may be written through indices that are on the device.
void index_put(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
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

/// The CPU refuses the last argument, half_to_float.
void softmax(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  if (arguments[2].toBool() && c10::isReducedFloatingType(arguments[0].toTensor().scalar_type())) {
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

/// The CPU kernel takes no generator, so it would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                           std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using torch::CppFunction;
  for (const char* name : {"convolution", "_convolution"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&convolution>());
  }
  m.impl("convolution_backward",
         CppFunction::makeFromBoxedFunction<&summed_in_float32<convolution>>());
  for (const char* name :
       {"embedding_dense_backward", "native_batch_norm_backward", "native_layer_norm_backward"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&summed_in_float32<run_on_host>>());
  }
  for (const char* name : {"_softmax", "_log_softmax"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&softmax>());
  }
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&softmax_backward>());
  }
  m.impl("mode.values", CppFunction::makeFromBoxedFunction<&run_on_host>());  // Checks the device.
  m.impl("one_hot", CppFunction::makeFromBoxedFunction<&one_hot>());
  m.impl("_index_put_impl_", CppFunction::makeFromBoxedFunction<&index_put>());
  m.impl("native_dropout", TORCH_FN(dropout));
}

}  // namespace foothill::npu
