// ATen operators that the plain fallback would run differently from the chip.

#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include <cmath>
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

/// Whether the first argument is in half precision, and a `weight` is in another dtype.
bool is_mixed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType dtype = arguments.front().toTensor().scalar_type();
  const auto weight = op.schema().argumentIndexWithName("weight");
  return c10::isReducedFloatingType(dtype) && weight && arguments[*weight].isTensor() &&
         arguments[*weight].toTensor().defined() &&
         arguments[*weight].toTensor().scalar_type() != dtype;
}

/// For CPU kernels that keep sums or coordinates in half precision, where a sum over the batch soon
/// stops growing. The chip keeps them in float32.
template <auto kKernel>
void in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::ScalarType dtype = arguments_of(op, stack).front().toTensor().scalar_type();
  if (!c10::isReducedFloatingType(dtype) || is_mixed(op, stack)) return kKernel(op, stack);
  call_in_float32(op.schema(), dtype, stack, [&](torch::jit::Stack* wide) { kKernel(op, wide); });
}

/// Widens the arguments that have the first one's dtype, and rounds the first result to it.
void first_result_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType dtype = arguments.front().toTensor().scalar_type();
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return tensor.scalar_type() == dtype ? tensor.to(at::kFloat) : tensor;
    });
  }
  run_on_host(op, stack);
  c10::IValue& first = std::span(*stack).last(op.schema().returns().size()).front();
  first = map_tensors(first, [&](const at::Tensor& made) { return made.to(dtype); });
}

/// A norm may have float32 parameters beside a half-precision input, and their gradients stay so.
void norm_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  (is_mixed(op, stack) ? first_result_in_float32 : in_float32<run_on_host>)(op, stack);
}

/// The largest difference is found by comparing with the distance, which must not be rounded.
void cdist_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const double p = arguments[3].toDouble();
  if (std::isinf(p) && c10::isReducedFloatingType(arguments[4].toTensor().scalar_type())) {
    arguments[4] = at::_cdist_forward(arguments[1].toTensor().to(at::kFloat),
                                      arguments[2].toTensor().to(at::kFloat), p, std::nullopt);
  }
  in_float32<run_on_host>(op, stack);
}

/// Only transposed convolutions sum in half precision on the CPU.
void convolution_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr int kTransposed = 6;
  (arguments_of(op, stack)[kTransposed].toBool() ? in_float32<convolution> : convolution)(op,
                                                                                          stack);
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
  in_float32<run_on_host>(op, stack);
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
    m.impl(name, CppFunction::makeFromBoxedFunction<&convolution_forward>());
  }
  m.impl("convolution_backward", CppFunction::makeFromBoxedFunction<&in_float32<convolution>>());
  for (const char* name :
       {"_nnpack_spatial_convolution", "binary_cross_entropy_with_logits",
        "embedding_dense_backward", "grid_sampler_2d", "grid_sampler_2d_backward",
        "grid_sampler_3d", "grid_sampler_3d_backward", "multilabel_margin_loss_forward",
        "nll_loss_forward", "slow_conv_transpose2d", "slow_conv_transpose2d.out",
        "slow_conv_transpose3d", "upsample_linear1d", "upsample_linear1d.out",
        "upsample_linear1d_backward", "upsample_trilinear3d", "upsample_trilinear3d.out"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&in_float32<run_on_host>>());
  }
  for (const char* name : {"prod", "prod.dim_int", "prod.int_out"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&product>());
  }
  for (const char* name : {"native_batch_norm_backward", "native_layer_norm_backward"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&norm_backward>());
  }
  m.impl("_cdist_backward", CppFunction::makeFromBoxedFunction<&cdist_backward>());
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
