#pragma once

#include <ATen/core/ivalue.h>

#include "torch/device/memory/memory_pool.h"
#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {

/// Runs the body of one of our operators. Of the tensors that it makes, only its results count as
/// the program's memory, with any argument that it has grown.
template <class Body>
auto with_temporaries(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                      const Body& body) {
  auto results = [&] {
    const MemoryPool::Temporaries temporaries;
    return body();
  }();
  const auto promote = [](const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    if (!storage || !storage.device().is_privateuseone()) return;
    MemoryPool::instance().promote(storage.device().index(), storage.data_ptr().get());
  };
  for (const c10::IValue& result : results) for_each_tensor(result, promote);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(schema.arguments()[i])) for_each_tensor(arguments[i], promote);
  }
  return results;
}

}  // namespace foothill::npu
