#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <memory>
#include <unordered_map>

#include "torch/device/memory/allocator.h"

namespace foothill::npu {

/// Shows npu tensors to CPU code for the length of a scope, and takes in what that code makes.
/// Nothing is copied either way. Inside the scope, operators run below autograd and autocast.
class HostAliases {
 public:
  /// Results will be on `device`.
  explicit HostAliases(c10::Device device);

  /// A CPU tensor over the bytes of an npu tensor; any other tensor is returned as it is. Tensors
  /// that share a storage still do, so PyTorch's overlap checks fire. The alias may outlive the
  /// scope.
  at::Tensor to_host(const at::Tensor& tensor);

  /// Takes in a write to the alias of `tensor`, which may have been reshaped or reallocated.
  void write_back(const at::Tensor& tensor);

  /// The npu tensor for a CPU result: the original of an alias, a view of its bytes, or a new one.
  at::Tensor to_device(const at::Tensor& host);

 private:
  /// Things on the device beside their CPU aliases, found by the address of either.
  template <class T>
  class PairMap {
   public:
    struct Pair {
      T device;
      T host;
    };
    const Pair* find(const void* address) const;
    const Pair& add(T device, T host);

   private:
    static constexpr std::size_t kFew = 8;
    c10::SmallVector<Pair, kFew> pairs_;
    // Only for more than a few: a fused optimiser passes thousands.
    std::unique_ptr<std::unordered_map<const void*, std::size_t>> index_;
  };

  c10::Storage to_host(const c10::Storage& storage);
  c10::Storage to_device(const c10::Storage& host, std::int64_t rank);

  c10::Device device_;
  WorkspaceScope workspace_;
  c10::impl::ExcludeDispatchKeyGuard below_autograd_;
  PairMap<at::Tensor> tensors_;
  PairMap<c10::Storage> storages_;
};

}  // namespace foothill::npu
