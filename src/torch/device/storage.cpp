#include "torch/device/storage.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/DimVector.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <typeinfo>
#include <utility>
#include <vector>

#include "torch/device/allocator.h"
#include "torch/device/memory_pool.h"
#include "torch/device/packed_copy.h"
#include "torch/device/runtime.h"
#include "torch/device/streams.h"

namespace foothill::npu {
namespace {

// A materializer is called once, when a storage next hands out a mutable pointer. That catches
// writes which no schema declares. Releases without it leave us the declared ones.
#if __has_include(<c10/core/StorageMaterializer.h>)
bool is_watched(const c10::StorageImpl& storage) { return storage.has_materializer(); }
void watch(c10::StorageImpl& storage, void (*on_write)(c10::StorageImpl*)) {
  if (!is_watched(storage)) storage.set_materializer(on_write);
}
#else
bool is_watched(const c10::StorageImpl& /*storage*/) { return true; }
void watch(c10::StorageImpl& /*storage*/, void (* /*on_write*/)(c10::StorageImpl*)) {}
#endif

class NpuStorage final : public c10::StorageImpl {
 public:
  using StorageImpl::StorageImpl;

  /// Null for a storage that another library made, as from_blob does.
  static NpuStorage* from(c10::StorageImpl* storage) {
    const bool ours = storage != nullptr && typeid(*storage) == typeid(NpuStorage);
    return ours ? static_cast<NpuStorage*>(storage) : nullptr;
  }
  static NpuStorage* from(const at::Tensor& tensor) {
    return from(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  }

  std::shared_ptr<const void> packed_copy(const at::Tensor& view, std::int64_t kind,
                                          c10::function_ref<std::shared_ptr<const void>()> build) {
    const std::scoped_lock lock(mutex_);
    // PyTorch clears the hook outside our lock, perhaps after another thread has added a copy.
    if (!is_watched(*this)) copies_.clear();
    for (const Copy& copy : copies_) {
      if (copy.matches(view, kind)) return copy.value;
    }
    std::shared_ptr<const void> value = build();
    make_room(view.nbytes());
    copies_.push_back({view.storage_offset(), kind, view.scalar_type(),
                       c10::DimVector(view.sizes()), c10::DimVector(view.strides()), view.nbytes(),
                       value});
    has_copies_ = true;
    watch(*this, [](StorageImpl* storage) { from(storage)->drop_copies(); });
    return value;
  }

  void drop_copies() {
    if (!has_copies_) return;
    const std::scoped_lock lock(mutex_);
    copies_.clear();
    has_copies_ = false;
  }

  bool has_copies() const { return has_copies_; }

  void release_resources() override {
    drop_copies();
    StorageImpl::release_resources();
  }

  Format format = Format::kNd;
  WriteLog writes;

 private:
  struct Copy {
    std::int64_t offset;
    std::int64_t kind;
    c10::ScalarType dtype;
    c10::DimVector sizes;
    c10::DimVector strides;
    std::size_t viewed_bytes;
    std::shared_ptr<const void> value;

    bool matches(const at::Tensor& view, std::int64_t wanted) const {
      return offset == view.storage_offset() && kind == wanted && dtype == view.scalar_type() &&
             view.sizes() == c10::IntArrayRef(sizes) && view.strides() == c10::IntArrayRef(strides);
    }
  };

  /// Drops the oldest copies. There is room for a slice per expert, or for the whole in two ways.
  void make_room(std::size_t viewed_bytes) {
    constexpr std::ptrdiff_t kMaxCopies = 512;
    auto kept = copies_.rbegin();
    for (; kept != copies_.rend() && kept - copies_.rbegin() + 1 < kMaxCopies; ++kept) {
      viewed_bytes += kept->viewed_bytes;
      if (viewed_bytes > 2 * nbytes()) break;
    }
    copies_.erase(copies_.begin(), kept.base());
  }

  std::recursive_mutex mutex_;  // A build that takes a mutable pointer comes back to drop_copies.
  std::vector<Copy> copies_;
  std::atomic<bool> has_copies_ = false;
};

void release_owner(void* owner) {
  c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(owner));
}

/// A CPU pointer to the bytes of `owner` that holds a reference to it.
c10::DataPtr borrow(const c10::Storage& owner) {
  c10::StorageImpl* storage = owner.unsafeGetStorageImpl();
  void* data = storage->data_ptr().get();
  c10::raw::intrusive_ptr::incref(storage);
  return {data, storage, release_owner, c10::kCPU};
}

void replace_bytes(const c10::Storage& storage, c10::DataPtr data, std::size_t bytes) {
  drop_packed_copies(storage);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

c10::DataPtr copy_of(const c10::Storage& source, c10::Device device, std::size_t bytes) {
  c10::DataPtr data = allocate(device, bytes);
  const std::size_t kept = std::min(bytes, source.nbytes());
  if (kept != 0 && source.data() != nullptr) std::memcpy(data.get(), source.data(), kept);
  return data;
}

}  // namespace

c10::Storage make_storage(c10::DataPtr data, std::size_t bytes, Format format) {
  auto storage = c10::make_intrusive<NpuStorage>(c10::StorageImpl::use_byte_size_t(),
                                                 static_cast<std::int64_t>(bytes), std::move(data),
                                                 device_allocator(), /*resizable=*/true);
  storage->format = format;
  return {std::move(storage)};
}

c10::Storage host_alias(const c10::Storage& owner) {
  c10::Storage alias(c10::Storage::use_byte_size_t(), owner.nbytes(), borrow(owner),
                     c10::GetCPUAllocator(), owner.resizable());
  const NpuStorage* ours = NpuStorage::from(owner.unsafeGetStorageImpl());
  if (ours != nullptr && ours->has_copies()) {
    watch(*alias.unsafeGetStorageImpl(), [](c10::StorageImpl* written) {
      auto* lender = written->data_ptr().cast_context<c10::StorageImpl>(release_owner);
      if (lender != nullptr) NpuStorage::from(lender)->drop_copies();
    });
  }
  return alias;
}

void take_over(const c10::Storage& owner, const c10::Storage& host) {
  const c10::Device device = owner.device();
  c10::DataPtr& bytes = host.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  // Workspace that the storage only points into, as after from_blob, is not its to give.
  const bool owned = bytes.get() == bytes.get_context();
  if (bytes.get() == nullptr) {
    replace_bytes(owner, {nullptr, device}, host.nbytes());
  } else if (owned && MemoryPool::instance().promote(device.index(), bytes.get())) {
    bytes.unsafe_set_device(device);
    replace_bytes(owner, std::move(bytes), host.nbytes());
    bytes = borrow(owner);
  } else {
    replace_bytes(owner, copy_of(host, device, host.nbytes()), host.nbytes());
  }
}

void resize_storage(const c10::Storage& storage, std::size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  replace_bytes(storage, copy_of(storage, storage.device(), bytes), bytes);
  if (WriteLog* log = write_log(storage)) log->clear();
}

void drop_packed_copies(const c10::Storage& storage) {
  if (NpuStorage* ours = NpuStorage::from(storage.unsafeGetStorageImpl())) ours->drop_copies();
}

WriteLog* write_log(const c10::Storage& storage) {
  NpuStorage* ours = NpuStorage::from(storage.unsafeGetStorageImpl());
  return ours != nullptr ? &ours->writes : nullptr;
}

std::shared_ptr<const void> untyped_packed_copy(
    const at::Tensor& view, std::int64_t kind,
    c10::function_ref<std::shared_ptr<const void>()> build) {
  NpuStorage* storage = NpuStorage::from(view);
  return storage != nullptr ? storage->packed_copy(view, kind, build) : build();
}

Format format_of(const at::Tensor& tensor) {
  const NpuStorage* storage = NpuStorage::from(tensor);
  return storage != nullptr ? storage->format : default_format(tensor.dim());
}

void set_format(const at::Tensor& tensor, Format format) {
  NpuStorage* storage = NpuStorage::from(tensor);
  TORCH_CHECK(storage != nullptr, "Only memory that an npu allocated can be given a format");
  storage->format = format;
}

void install_storage() {
  c10::SetAllocator(kNpu, device_allocator());
  c10::SetStorageImplCreate(
      kNpu,
      [](c10::StorageImpl::use_byte_size_t tag, c10::SymInt bytes, c10::DataPtr data,
         c10::Allocator* allocator, bool resizable) -> c10::intrusive_ptr<c10::StorageImpl> {
        if (data == nullptr)
          return c10::make_intrusive<NpuStorage>(tag, bytes, allocator, resizable);
        return c10::make_intrusive<NpuStorage>(tag, std::move(bytes), std::move(data), allocator,
                                               resizable);
      });
}

}  // namespace foothill::npu
