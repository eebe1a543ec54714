#pragma once

#include <ATen/core/Tensor.h>

#include <type_traits>

#include "torch/device/memory/storage.h"

namespace foothill::npu {

/// The elements of a tensor that this call writes. mutable_data_ptr() would mean that the address
/// has left for good, after which the storage keeps no packed copy.
template <class T = void>
T* output_data(const at::Tensor& tensor) {
  if (tensor.is_privateuseone()) {
    drop_packed_copies(tensor.storage());
  } else {
    tensor.mutable_data_ptr();  // Ends a CPU tensor's copy-on-write.
  }
  if constexpr (std::is_void_v<T>) {
    return const_cast<void*>(tensor.const_data_ptr());
  } else {
    return const_cast<T*>(tensor.const_data_ptr<T>());
  }
}

}  // namespace foothill::npu
