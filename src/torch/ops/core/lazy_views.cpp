#include "torch/ops/core/lazy_views.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>
#include <utility>
#include <vector>

#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {
namespace lazy_views {
namespace {

using c10::DispatchKey;

constexpr c10::DispatchKeySet kLazyKeys{DispatchKey::Conjugate, DispatchKey::Negative,
                                        DispatchKey::ZeroTensor};

/// A lazy view that the operator writes, and the plain copy that it is given.
struct WriteBack {
  at::Tensor view;
  at::Tensor plain;
};

void check_writable(const c10::FunctionSchema& schema, const c10::Argument& argument,
                    const at::Tensor& tensor) {
  TORCH_CHECK(!tensor._is_zerotensor(), schema.name(), ": ", argument.name(),
              " is written, so it needs memory, but got an immutable zero tensor. Clone it");
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, schema.name(), ": ",
              argument.name(), " is written, so its elements must not share memory, but got ",
              "strides ", tensor.sym_strides());
}

void call_with_plain_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::size_t first = stack->size() - schema.arguments().size();
  std::vector<WriteBack> writes;
  const at::AutoDispatchBelowADInplaceOrView below;
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    c10::IValue& value = (*stack)[first + i];
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.key_set().has_any(kLazyKeys)) return tensor;
      if (!is_written(argument)) return tensor.clone();
      check_writable(schema, argument, tensor);
      return writes.emplace_back(WriteBack{tensor, tensor.clone()}).plain;
    });
  }
  op.redispatchBoxed(keys - kLazyKeys, stack);
  for (const WriteBack& write : writes) {
    write.view.copy_(write.plain);
    if (!write.view.is_inference()) write.view.unsafeGetTensorImpl()->bump_version();
    for (std::size_t i = first; i < stack->size(); ++i) {
      (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& result) {
        return result.is_same(write.plain) ? write.view : result;
      });
    }
  }
}

}  // namespace
}  // namespace lazy_views

void install_lazy_views() {
  // Registrations last as long as their library.
  static auto* const libraries = new std::vector<torch::Library>;
  const std::vector<c10::OperatorName> names = c10::Dispatcher::singleton().getAllOpNames();
  for (const std::string space : {"npu", "atb", "mindiesd", "foothill"}) {
    for (const c10::DispatchKey key : lazy_views::kLazyKeys) {
      torch::Library& library =
          libraries->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
      for (const c10::OperatorName& name : names) {
        if (name.getNamespace() != space) continue;
        library.impl(
            c10::toString(name).c_str(),
            torch::CppFunction::makeFromBoxedFunction<&lazy_views::call_with_plain_tensors>());
      }
    }
  }
}

}  // namespace foothill::npu
