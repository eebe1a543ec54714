#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>

namespace foothill::npu {

std::shared_ptr<const void> untyped_packed_copy(
    const at::Tensor& view, std::int64_t kind,
    c10::function_ref<std::shared_ptr<const void>()> build);

/// The T that `build()` returns, kept on the storage of `view` until something writes to it.
///
/// Copies are told apart by the view's offset, sizes, strides and dtype, and by `kind`, which must
/// determine T. `build` runs under the storage's lock and should read through const_data_ptr():
/// data_ptr() counts as a write. A copy is not device memory, so T must not hold npu tensors.
template <class T, class Build>
std::shared_ptr<const T> packed_copy(const at::Tensor& view, std::int64_t kind, Build&& build) {
  return std::static_pointer_cast<const T>(untyped_packed_copy(
      view, kind, [&]() -> std::shared_ptr<const void> { return std::make_shared<T>(build()); }));
}

}  // namespace foothill::npu
