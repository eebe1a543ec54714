#include "torch/ops/core/lazy_views.h"

#include <ATen/core/LegacyTypeDispatch.h>

namespace foothill::npu {

void call_with_plain_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::size_t first = stack.size() - schema.arguments().size();
  // Each lazy view that the operator writes, with the plain copy that it is given.
  std::vector<std::pair<Tensor, Tensor>> writes;
  const at::AutoDispatchBelowADInplaceOrView below;
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    stack[first + i] = map_tensors(stack[first + i], [&](const Tensor& tensor) {
      if (!tensor.key_set().has_any(kLazyKeys)) return tensor;
      if (!is_written(argument)) return tensor.clone();
      TORCH_CHECK(!tensor._is_zerotensor(), bare_name(schema), ": ", argument.name(),
                  " is written, so it needs memory, but got an immutable zero tensor. Clone it");
      check_writable(bare_name(schema), argument.name(), tensor);
      return writes.emplace_back(tensor, tensor.clone()).second;
    });
  }
  op.redispatchBoxed(keys - kLazyKeys, &stack);
  for (const auto& write : writes) {
    write.first.copy_(write.second);
    if (!write.first.is_inference()) write.first.unsafeGetTensorImpl()->bump_version();
    for (std::size_t i = first; i < stack.size(); ++i) {
      stack[i] = map_tensors(stack[i], [&](const Tensor& result) {
        return result.is_same(write.second) ? write.first : result;
      });
    }
  }
}

}  // namespace foothill::npu
