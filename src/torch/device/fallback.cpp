#include "torch/device/fallback.h"

#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "torch/device/generator.h"
#include "torch/device/ivalues.h"
#include "torch/device/loan.h"
#include "torch/device/runtime.h"

namespace foothill::npu {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  const c10::TypePtr& type = optional != nullptr ? optional->getElementType() : argument.type();
  return type->kind() == c10::TypeKind::GeneratorType;
}

/// PyTorch lets a device operator read scalars, index lists and sequence lengths from the CPU.
bool may_be_on_cpu(const c10::Argument& argument, const at::Tensor& tensor) {
  if (is_written(argument)) return false;
  return tensor.dim() == 0 || *argument.type() == *c10::ListType::ofOptionalTensors() ||
         argument.name().ends_with("lengths");
}

/// The npu that a call runs on. Throws if its tensors are on several devices.
c10::Device common_device(const c10::FunctionSchema& schema, Arguments arguments) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!device && tensor.is_privateuseone()) device = tensor.device();
    });
    if (value.isDevice() && value.toDevice().type() == kNpu) device = value.toDevice();
  }
  const c10::Device common = resolve(device);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == common || (tensor.is_cpu() && may_be_on_cpu(argument, tensor)),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  common, " and ", tensor.device(), "! (when checking argument for argument ",
                  argument.name(), " in method ", schema.name(), ")");
    });
  }
  return common;
}

c10::IValue host_argument(const c10::Argument& argument, const c10::IValue& value,
                          c10::Device device, Loan& loan) {
  if (value.isDevice() && value.toDevice().type() == kNpu) return c10::Device(c10::kCPU);
  if (value.isGenerator() || (value.isNone() && is_generator(argument))) {
    return host_generator(next_stream(value.toOptional<at::Generator>(), device));
  }
  return map_tensors(value, [&](const at::Tensor& tensor) { return loan.lend(tensor); });
}

/// Composite operators that we run whole on the host, because their bodies look at the device.
constexpr std::array<std::string_view, 1> kDeviceBoundComposites{"aten::mode"};

/// A composite kernel outranks a fallback, so an operator with both must be claimed by name.
bool must_be_claimed(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
    return false;
  }
  if (std::ranges::find(kDeviceBoundComposites, name) != kDeviceBoundComposites.end()) {
    return !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
  }
  return op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              op.operator_name(), " is not implemented for npu");
  const std::size_t count = schema.arguments().size();
  const Arguments arguments = torch::jit::last(*stack, count);
  const c10::Device device = common_device(schema, arguments);

  Loan loan(device);
  torch::jit::Stack host;
  host.reserve(std::max(count, schema.returns().size()));
  for (std::size_t i = 0; i < count; ++i) {
    host.push_back(host_argument(schema.arguments()[i], arguments[i], device, loan));
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &host);

  for (std::size_t i = 0; i < count; ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { loan.settle(tensor); });
  }
  torch::jit::drop(*stack, count);
  for (const c10::IValue& result : host) {
    stack->push_back(map_tensors(result, [&](const at::Tensor& made) { return loan.adopt(made); }));
  }
}

void install_fallback() {
  const auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  const auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, c10::DispatchKey::PrivateUse1, __FILE__,
                              __LINE__);
  };
  static auto* const everything = library("_");
  static auto* const aten = library("aten");
  everything->fallback(kernel());
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (op && must_be_claimed(*op)) aten->impl(c10::toString(name).c_str(), kernel());
  }
}

}  // namespace foothill::npu
