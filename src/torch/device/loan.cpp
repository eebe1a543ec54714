#include "torch/device/loan.h"

#include <utility>

#include "torch/device/runtime.h"
#include "torch/device/storage.h"

namespace foothill::npu {
namespace {

using c10::DispatchKey;

const void* address_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
const void* address_of(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

/// `like` over another storage, on the backend that `key` names.
at::Tensor rebind(const at::Tensor& like, c10::Storage storage, DispatchKey key) {
  TORCH_CHECK_NOT_IMPLEMENTED(like.layout() == c10::kStrided && !like.is_nested(),
                              "An npu holds only dense tensors, but got ", like.toString());
  c10::DispatchKeySet keys(key);
  for (const DispatchKey bit :
       {DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor}) {
    if (like.key_set().has(bit)) keys = keys.add(bit);
  }
  at::Tensor twin =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_geometry(twin, like);
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) {
    twin.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return twin;
}

}  // namespace

template <class T>
auto Loan::Twins<T>::find(const void* address) const -> const Pair* {
  if (index_) {
    const auto found = index_->find(address);
    return found != index_->end() ? &pairs_[found->second] : nullptr;
  }
  for (const Pair& pair : pairs_) {
    if (address_of(pair.device) == address || address_of(pair.host) == address) return &pair;
  }
  return nullptr;
}

template <class T>
auto Loan::Twins<T>::add(T device, T host) -> const Pair& {
  pairs_.push_back({std::move(device), std::move(host)});
  if (pairs_.size() > kFew) {
    const std::size_t first = index_ ? pairs_.size() - 1 : 0;
    if (!index_) index_ = std::make_unique<std::unordered_map<const void*, std::size_t>>();
    for (std::size_t i = first; i < pairs_.size(); ++i) {
      index_->emplace(address_of(pairs_[i].device), i);
      index_->emplace(address_of(pairs_[i].host), i);
    }
  }
  return pairs_.back();
}

Loan::Loan(c10::Device device)
    : device_(resolve(device)),
      workspace_(device_.index()),
      below_autograd_(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                      c10::autocast_dispatch_keyset) {
  initialize();
}

at::Tensor Loan::lend(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  if (const auto* known = tensors_.find(address_of(tensor))) return known->host;
  return tensors_.add(tensor, rebind(tensor, lend(tensor.storage()), DispatchKey::CPU)).host;
}

c10::Storage Loan::lend(const c10::Storage& storage) {
  if (const auto* known = storages_.find(address_of(storage))) return known->host;
  return storages_.add(storage, host_alias(storage)).host;
}

void Loan::settle(const at::Tensor& tensor) {
  const auto* pair = tensors_.find(address_of(tensor));
  if (pair == nullptr) return;
  const at::Tensor& host = pair->host;
  c10::Storage storage = adopt(host.storage(), host.dim());
  drop_packed_copies(storage);
  if (!storage.is_alias_of(tensor.storage())) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  }
  if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
      host.storage_offset() != tensor.storage_offset()) {
    copy_geometry(tensor, host);
  }
  // Some linear algebra conjugates its `out` lazily.
  if (host.is_conj() != tensor.is_conj()) tensor._set_conj(host.is_conj());
}

at::Tensor Loan::adopt(const at::Tensor& host) {
  if (!host.defined() || !host.is_cpu()) return host;
  if (const auto* known = tensors_.find(address_of(host))) return known->device;
  c10::Storage storage = host.has_storage() ? adopt(host.storage(), host.dim()) : c10::Storage();
  return rebind(host, std::move(storage), DispatchKey::PrivateUse1);
}

c10::Storage Loan::adopt(const c10::Storage& host, std::int64_t rank) {
  const auto* pair = storages_.find(address_of(host));
  if (pair == nullptr) {
    pair = &storages_.add(make_storage({nullptr, device_}, 0, default_format(rank)), host);
  }
  // Either is new, or the kernel has grown an `out` tensor, whose other views must follow.
  if (pair->device.data() != host.data() || pair->device.nbytes() != host.nbytes()) {
    take_over(pair->device, host);
  }
  return pair->device;
}

}  // namespace foothill::npu
