// The ATen operators that view a storage, or change a tensor's shape or storage in place.

#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "torch/device/fallback/tensor_metadata.h"
#include "torch/device/memory/empty.h"
#include "torch/device/memory/storage.h"

namespace foothill::npu::native_views {
namespace {

using std::optional;

/// PyTorch changes the shape before it grows the storage. If memory then runs out, the tensor must
/// not be left larger than its bytes.
template <class Reshape>
void reshape_or_restore(const at::Tensor& self, const Reshape& reshape) {
  const c10::DeviceGuard guard(self.device());  // A storage grows on the current device.
  const at::Tensor before = with_storage(self, self.storage());
  try {
    reshape();
  } catch (...) {
    copy_metadata(self, before, before.storage());
    throw;
  }
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         optional<c10::MemoryFormat> memory_format) {
  prepare_to_resize(self.storage());
  reshape_or_restore(self, [&] { at::native::resize_(self, sizes, memory_format); });
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is ATen's.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, std::int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  if (storage) prepare_to_resize(storage);
  reshape_or_restore(self, [&] {
    at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
  });
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, empty({0}, at::kByte, self.device()).storage(), 0, {0}, {});
}

/// Whether `self.data = from` is allowed. PyTorch's list of devices leaves ours out, and without it
/// Module.to() would replace parameters, cutting them off from optimisers and from tied weights.
bool can_take_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_ours = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && !tensor.is_nested() &&
           !tensor.is_quantized() && (tensor.layout() == c10::kStrided || tensor.is_sparse());
  };
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set()) ||
         (is_ours(self) && is_ours(from) && self.layout() == from.layout());
}

void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("resize_", TORCH_FN(resize));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

}  // namespace foothill::npu::native_views
