#include "torch/device/capture.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "chip/machine.h"
#include "torch/device/generator.h"
#include "torch/device/ivalues.h"
#include "torch/device/operator_checks.h"
#include "torch/device/runtime.h"
#include "torch/device/step.h"
#include "torch/device/streams.h"

namespace foothill::npu {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

/// PyTorch keeps this key for a fake mode in C++ and registers nothing for it. It lies below
/// autograd, autocast and tensor subclasses and above every backend, which is where kernels launch.
constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::Fake;

constexpr c10::DispatchKeySet kOwnWorkKeys = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset |
                                             c10::DispatchKeySet(kCaptureKey);

bool any_on_npu(Arguments values) {
  bool found = false;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { found |= tensor.is_privateuseone(); });
  }
  return found;
}

/// Batch norm and the collectives write to arguments without their schemas saying so.
bool may_write(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  return is_written(argument) || argument.name().starts_with("running_") ||
         schema.name().starts_with("c10d::");
}

bool makes_views(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && !schema.is_mutable() &&
         schema.returns().front().alias_info() != nullptr;
}

class Recorder {
 public:
  Recorder() {
    for (int device = 0; device < device_count(); ++device) {
      remember(default_generator(static_cast<c10::DeviceIndex>(device)));
    }
  }

  void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const Arguments arguments = torch::jit::last(*stack, schema.arguments().size());
    const bool reads_npu = any_on_npu(arguments);
    if (reads_npu && waits_for_device(op, arguments)) refuse_if_capturing(schema.name().c_str());
    if (reads_npu && is_named(op, "aten::lift_fresh")) record_literal(arguments[0].toTensor());
    const bool may_make_npu = std::ranges::any_of(arguments, [](const c10::IValue& value) {
      return value.isDevice() && value.toDevice().type() == kNpu;
    });
    if ((!reads_npu && !may_make_npu) || makes_views(schema)) return op.callBoxed(stack);

    Step step = step_for(op, arguments);
    op.callBoxed(stack);
    for (const c10::IValue& result : torch::jit::last(*stack, schema.returns().size())) {
      for_each_tensor(result, [&](const at::Tensor& made) { add_output(step, made); });
    }
    steps_.push_back(std::move(step));
  }

  std::vector<Step> take_steps() { return std::exchange(steps_, {}); }

  void finish() {
    for (auto& [address, seen] : seen_) {
      // What the program still holds must be refilled in place.
      if (auto alive = seen.storage.lock()) {
        seen.buffer->storage = c10::Storage(std::move(alive));
        seen.buffer->is_fixed = true;
      }
    }
    for (const auto& [address, undo] : undo_) {
      const auto& [storage, before] = undo;
      const at::Tensor bytes = bytes_of(storage);
      const std::int64_t size = std::min(bytes.numel(), before.numel());
      bytes.narrow(0, 0, size).copy_(before.narrow(0, 0, size));
    }
    for (auto& [generator, offset] : offsets_) generator.set_offset(offset);
  }

 private:
  struct Seen {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Also keeps the address from being reused.
    std::shared_ptr<Buffer> buffer;
  };

  Step step_for(const c10::OperatorHandle& op, Arguments arguments) {
    Step step{op, c10::GradMode::is_enabled(), {}, {}, {}};
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isGenerator()) remember(arguments[i].toGenerator());
      const bool written = may_write(op.schema(), op.schema().arguments()[i]);
      step.arguments.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (!tensor.is_privateuseone()) {
          if (written) back_up(tensor.storage());
          // A kernel takes a scalar from the host by value; only a copy reads host memory.
          const bool by_value = tensor.dim() == 0 && !is_named(op, "aten::copy_") &&
                                !tensor.unsafeGetTensorImpl()->is_wrapped_number();
          return by_value ? tensor.clone() : tensor;
        }
        at::Tensor geometry = geometry_of(tensor);
        auto [buffer, is_new] = buffer_of(tensor);
        if (is_new) *buffer = {tensor.storage(), /*is_fixed=*/true};
        if (written && buffer->is_fixed) back_up(tensor.storage());
        ++buffer->uses;
        step.inputs.push_back({std::move(buffer), geometry});
        return geometry;
      }));
    }
    return step;
  }

  void add_output(Step& step, const at::Tensor& made) {
    step.outputs.emplace_back();
    if (!made.is_privateuseone()) return;
    at::Tensor geometry = geometry_of(made);
    auto [buffer, is_new] = buffer_of(made);
    if (is_new) step.outputs.back() = {std::move(buffer), std::move(geometry)};
  }

  /// torch.tensor hides its work from the dispatcher. Each replay must start from the same values.
  void record_literal(const at::Tensor& literal) {
    static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
    if (seen_.contains(literal.storage().unsafeGetStorageImpl())) return;
    Step step = step_for(clone, {literal.clone(), c10::IValue()});
    add_output(step, literal);
    steps_.push_back(std::move(step));
  }

  std::pair<std::shared_ptr<Buffer>, bool> buffer_of(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    const auto [found, is_new] = seen_.try_emplace(
        storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl(), std::make_shared<Buffer>());
    return {found->second.buffer, is_new};
  }

  /// On the host, so that it is not counted as device memory.
  void back_up(const c10::Storage& storage) {
    if (undo_.contains(storage.unsafeGetStorageImpl())) return;
    undo_.try_emplace(storage.unsafeGetStorageImpl(), storage,
                      bytes_of(storage).to(at::kCPU, /*non_blocking=*/false, /*copy=*/true));
  }

  void remember(const at::Generator& generator) {
    const auto is_known = [&](const auto& entry) { return entry.first == generator; };
    if (generator.device().type() == kNpu && std::ranges::none_of(offsets_, is_known)) {
      offsets_.emplace_back(generator, generator.get_offset());
    }
  }

  std::vector<Step> steps_;
  std::unordered_map<const c10::StorageImpl*, Seen> seen_;
  std::unordered_map<const c10::StorageImpl*, std::pair<c10::Storage, at::Tensor>> undo_;
  std::vector<std::pair<at::Generator, std::uint64_t>> offsets_;
};

thread_local std::unique_ptr<Recorder> recorder;

void capture_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // In inference mode composites come this far whole. Only their parts tell views from copies.
  constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  if (op.hasKernelForDispatchKey(kComposite) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
      (!op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) || is_checked_whole(op))) {
    return op.callBoxedForDispatchKey(kComposite, *stack);
  }
  // Everything above the key has had its turn with this call.
  const c10::impl::ExcludeDispatchKeyGuard below(
      kOwnWorkKeys | c10::python_ks | c10::DispatchKeySet(c10::DispatchKey::Functionalize));
  // A thread that inherits our dispatch keys does not inherit the capture.
  recorder ? recorder->record(op, stack) : op.callBoxed(stack);
}

}  // namespace

void begin_capture() {
  TORCH_CHECK(!is_capturing(), "NPUGraph: this thread is already capturing a graph");
  [[maybe_unused]] static const auto* const library = [] {
    auto* all = new torch::Library(torch::Library::IMPL, "_", kCaptureKey, __FILE__, __LINE__);
    all->fallback(torch::CppFunction::makeFromBoxedFunction<&capture_kernel>());
    return all;
  }();
  // Captured work does not run on a chip, so it races with nothing that comes before or after.
  synchronize_all_devices();
  recorder = std::make_unique<Recorder>();
  c10::impl::tls_set_dispatch_key_included(kCaptureKey, true);
}

std::vector<Step> take_steps() { return recorder->take_steps(); }

void end_capture() {
  c10::impl::tls_set_dispatch_key_included(kCaptureKey, false);
  const c10::impl::ExcludeDispatchKeyGuard below(kOwnWorkKeys);
  synchronize_all_devices();
  std::exchange(recorder, nullptr)->finish();
}

bool is_capturing() { return recorder != nullptr; }

void refuse_if_capturing(const char* what) {
  TORCH_CHECK(!is_capturing(), what, " makes the host wait for the device, which is not permitted ",
              "while an NPUGraph is being captured");
}

}  // namespace foothill::npu
