// ATen operators that the plain fallback would run differently from the chip.

#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/cdist_native.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <cmath>
#include <span>
#include <tuple>

#include "torch/device/fallback/fallback.h"
#include "torch/device/fallback/widening.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {
namespace {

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

/// The chip never finds Euclidean distances by a matrix product, which cancels near zero.
at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, double p,
                 std::optional<std::int64_t> compute_mode) {
  constexpr std::int64_t kWithoutProduct = 2;
  return at::native::cdist(x1, x2, p, p == 2 ? kWithoutProduct : compute_mode);
}

/// Without a `dim`, upstream flattens the input, and so keeps one dimension at most.
template <std::int64_t kKept>
void position_of_extreme(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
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
  (arguments_of(op, stack)[kTransposed].toBool() ? in_float32<run_on_host> : run_on_host)(op,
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
  const at::Tensor mask = input.new_empty(input.sizes(), at::kBool);
  if (!train.value_or(true)) return {input.clone(c10::MemoryFormat::Contiguous), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using torch::CppFunction;
  for (const char* name : {"convolution", "_convolution"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&convolution_forward>());
  }
  for (const char* name :
       {"_nnpack_spatial_convolution", "convolution_backward", "embedding_dense_backward",
        "grid_sampler_2d", "grid_sampler_2d_backward", "grid_sampler_3d",
        "grid_sampler_3d_backward", "multilabel_margin_loss_forward", "nll_loss_forward",
        "slow_conv_transpose2d", "slow_conv_transpose2d.out", "slow_conv_transpose3d",
        "upsample_linear1d", "upsample_linear1d.out", "upsample_linear1d_backward",
        "upsample_trilinear3d", "upsample_trilinear3d.out"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&in_float32<run_on_host>>());
  }
  for (const char* name : {"prod", "prod.dim_int", "prod.int_out"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&product>());
  }
  m.impl("binary_cross_entropy_with_logits", CppFunction::makeFromBoxedFunction<&logits_loss>());
  m.impl("_fused_adamw_", CppFunction::makeFromBoxedFunction<&fused_adamw>());
  m.impl("argmax", CppFunction::makeFromBoxedFunction<&position_of_extreme<1>>());
  m.impl("argmin", CppFunction::makeFromBoxedFunction<&position_of_extreme<0>>());
  m.impl("cdist", TORCH_FN(cdist));
  m.impl("_cdist_backward", CppFunction::makeFromBoxedFunction<&cdist_backward>());
  for (const char* name : {"_softmax", "_log_softmax"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&softmax>());
  }
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&softmax_backward>());
  }
  m.impl("mode.values", CppFunction::makeFromBoxedFunction<&run_on_host>());  // Checks the device.
  m.impl("one_hot", CppFunction::makeFromBoxedFunction<&one_hot>());
  for (const char* name : {"_index_put_impl_", "index_put"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&index_put>());
  }
  m.impl("native_dropout", TORCH_FN(dropout));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("binary_cross_entropy_with_logits",
         torch::CppFunction::makeFromBoxedFunction<&differentiable_logits_loss>());
  m.impl("cdist", TORCH_FN(cdist));
}

}  // namespace foothill::npu
