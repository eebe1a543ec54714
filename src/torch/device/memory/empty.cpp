#include "torch/device/memory/empty.h"

#include <ATen/EmptyTensor.h>

#include "torch/device/memory/allocator.h"
#include "torch/device/memory/storage.h"
#include "torch/device/runtime/runtime.h"

namespace foothill::npu {
namespace {

at::Tensor unshaped(std::size_t bytes, std::size_t rank, c10::ScalarType dtype,
                    c10::Device device) {
  const Format format = default_format(static_cast<std::int64_t>(rank));
  return at::detail::make_tensor<c10::TensorImpl>(
      make_storage(allocate(resolve(device), bytes), bytes, format),
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
}

}  // namespace

at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  at::detail::check_size_nonnegative(sizes);
  const auto bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  at::Tensor tensor = unshaped(bytes, sizes.size(), dtype, device);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                         c10::Device device) {
  at::detail::check_size_nonnegative(sizes);
  const auto bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  at::Tensor tensor = unshaped(bytes, sizes.size(), dtype, device);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace foothill::npu
