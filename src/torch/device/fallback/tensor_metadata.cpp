#include "torch/device/fallback/tensor_metadata.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include <utility>

namespace foothill::npu {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

/// The keys that say what kind of tensor it is, and which lazy operations are pending on it.
constexpr DispatchKeySet kKindKeys({DispatchKey::Dense, DispatchKey::Quantized, DispatchKey::Sparse,
                                    DispatchKey::NestedTensor, DispatchKey::AutogradNestedTensor,
                                    DispatchKey::Conjugate, DispatchKey::Negative,
                                    DispatchKey::ZeroTensor});

DispatchKeySet keys_on(c10::DeviceType device, const at::Tensor& like) {
  const auto backend =
      device == c10::kCPU ? c10::BackendComponent::CPUBit : c10::BackendComponent::PrivateUse1Bit;
  return (like.key_set() & kKindKeys) | DispatchKeySet(backend);
}

template <class Impl>
Impl& impl_of(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

void fill_sparse(const at::Tensor& tensor, const at::SparseTensorImpl& like,
                 const at::Tensor& indices, const at::Tensor& values) {
  auto& sparse = impl_of<at::SparseTensorImpl>(tensor);
  sparse.raw_resize_(like.sparse_dim(), like.dense_dim(), like.sizes());
  sparse.set_indices_and_values_unsafe(indices, values);
  sparse.set_coalesced(like.coalesced());
}

}  // namespace

const c10::Storage& storage_of(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided, "An npu holds strided and COO ",
                              "tensors, but got layout ", tensor.layout());
  return tensor.storage();
}

at::Tensor with_storage(const at::Tensor& like, c10::Storage storage) {
  using at::detail::make_tensor;
  const DispatchKeySet keys = keys_on(storage.device_type(), like);
  if (like.is_nested()) {
    const auto& nested = impl_of<at::native::NestedTensorImpl>(like);
    return make_tensor<at::native::NestedTensorImpl>(
        std::move(storage), keys, like.dtype(), nested.get_nested_sizes(),
        nested.get_nested_strides(), nested.get_storage_offsets());
  }
  at::Tensor made = like.is_quantized()
                        ? make_tensor<at::QTensorImpl>(std::move(storage), keys, like.dtype(),
                                                       impl_of<at::QTensorImpl>(like).quantizer())
                        : make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_geometry(made, like);
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) {
    made.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return made;
}

void copy_metadata(const at::Tensor& tensor, const at::Tensor& changed, c10::Storage storage) {
  if (!storage.is_alias_of(tensor.storage())) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  }
  if (tensor.is_nested()) return;
  if (changed.sizes() != tensor.sizes() || changed.strides() != tensor.strides() ||
      changed.storage_offset() != tensor.storage_offset()) {
    copy_geometry(tensor, changed);
  }
  if (tensor.is_quantized()) {
    impl_of<at::QTensorImpl>(tensor).set_quantizer_(impl_of<at::QTensorImpl>(changed).quantizer());
  }
  // Some linear algebra conjugates its `out` lazily.
  if (changed.is_conj() != tensor.is_conj()) tensor._set_conj(changed.is_conj());
}

at::Tensor with_sparse_parts(const at::Tensor& like, MapPart map_part) {
  const auto& sparse = impl_of<at::SparseTensorImpl>(like);
  const at::Tensor values = map_part(sparse.values());
  const c10::DeviceGuard guard(values.device());  // The constructor uses the current device.
  at::Tensor made = at::detail::make_tensor<at::SparseTensorImpl>(
      keys_on(values.device().type(), like), like.dtype());
  fill_sparse(made, sparse, map_part(sparse.indices()), values);
  return made;
}

void copy_sparse_metadata(const at::Tensor& tensor, const at::Tensor& changed, MapPart map_part) {
  const auto& sparse = impl_of<at::SparseTensorImpl>(changed);
  fill_sparse(tensor, sparse, map_part(sparse.indices()), map_part(sparse.values()));
}

}  // namespace foothill::npu
