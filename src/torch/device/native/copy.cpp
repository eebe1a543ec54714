// The ATen operators that make, view, resize and copy memory. They cannot go through the fallback.

#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/contiguous_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "torch/device/fallback/host_aliases.h"
#include "torch/device/fallback/tensor_metadata.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/empty.h"
#include "torch/device/memory/memory_format.h"
#include "torch/device/memory/storage.h"
#include "torch/device/runtime/runtime.h"
#include "torch/device/runtime/streams.h"

namespace foothill::npu {
namespace {

using std::optional;

void check_options(optional<c10::Layout> layout, optional<bool> pin_memory) {
  TORCH_CHECK_NOT_IMPLEMENTED(c10::layout_or_default(layout) == c10::kStrided,
                              "An npu holds only dense tensors, but got layout ", *layout);
  TORCH_CHECK(!c10::pinned_memory_or_default(pin_memory), "Only dense CPU tensors can be pinned");
}

at::Tensor filled_if_deterministic(at::Tensor tensor) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() &&
      !c10::isQIntType(tensor.scalar_type())) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

at::Tensor aten_empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype,
                      optional<c10::Layout> layout, optional<c10::Device> device,
                      optional<bool> pin_memory, optional<c10::MemoryFormat> memory_format) {
  check_options(layout, pin_memory);
  at::Tensor tensor = empty(sizes, c10::dtype_or_default(dtype), resolve(device));
  if (memory_format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*memory_format);
  return filled_if_deterministic(std::move(tensor));
}

at::Tensor aten_empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                              optional<c10::Device> device, optional<bool> pin_memory) {
  check_options(layout, pin_memory);
  return filled_if_deterministic(
      empty_strided(sizes, strides, c10::dtype_or_default(dtype), resolve(device)));
}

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

/// On an npu, quint4x2 is plain data: each element is a byte that holds two values. PyTorch's
/// kernels refuse the dtype, so it is moved as bytes.
bool is_packed(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kQUInt4x2 && !tensor.is_quantized();
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (is_packed(self) && is_packed(source)) {
    self.view(at::kByte).copy_(source.view(at::kByte));
    return self;
  }
  const bool is_transfer = !self.is_privateuseone() || !source.is_privateuseone();
  if (!is_transfer) {
    begin_call();
    check_order("aten::copy_", source);
    check_order("aten::copy_", self);
  }
  const c10::Device device = self.is_privateuseone() ? self.device() : source.device();
  HostAliases aliases(device);
  at::Tensor host = aliases.to_host(self);
  at::native::copy_(host, aliases.to_host(source), non_blocking);
  drop_packed_copies(self.storage());
  note_write(self);
  if (is_transfer && !non_blocking) synchronize_stream(current_stream(device));
  return self;
}

at::Tensor aten_empty_like(const at::Tensor& self, optional<c10::ScalarType> dtype,
                           optional<c10::Layout> layout, optional<c10::Device> device,
                           optional<bool> pin_memory, optional<c10::MemoryFormat> format) {
  if (device.value_or(self.device()).is_privateuseone()) format = without_channels_last(format);
  return at::native::empty_like(self, dtype, layout, device, pin_memory, format);
}

/// PyTorch's goes through `clone`, which would drop the format in silence.
at::Tensor aten_contiguous(const at::Tensor& self, c10::MemoryFormat format) {
  if (!is_channels_last(format)) return at::native::contiguous(self, format);
  const bool copies = !self.sym_is_contiguous(format).guard_bool(__FILE__, __LINE__);
  return copies ? self.to(self.scalar_type(), /*non_blocking=*/false, /*copy=*/true, format) : self;
}

at::Tensor to_copy(const at::Tensor& self, optional<c10::ScalarType> dtype,
                   optional<c10::Layout> layout, optional<c10::Device> device,
                   optional<bool> pin_memory, bool non_blocking,
                   optional<c10::MemoryFormat> memory_format) {
  if (is_packed(self) && dtype.value_or(at::kQUInt4x2) == at::kQUInt4x2) {
    return to_copy(self.view(at::kByte), at::kByte, layout, device, pin_memory, non_blocking,
                   memory_format)
        .view(at::kQUInt4x2);
  }
  // Upstream makes this exception only for a plain cast.
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble && !layout && !device) {
    report({"dtype", "aten::to", "a cast to float64 gives float32 on a chip",
            "Stay in float32, or move the tensor to the CPU first."});
    dtype = at::kFloat;
  }
  if (is_channels_last(memory_format)) {
    report({"argument", "aten::to", "a chip refuses the channels-last memory formats",
            "Leave memory_format out."});
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, memory_format);
}

/// Copy-on-write would need the storage's one write hook, which guards our packed copies.
at::Tensor lazy_clone(const at::Tensor& self) {
  const auto bytes = static_cast<std::int64_t>(self.storage().nbytes());
  const at::Tensor whole = empty({0}, at::kByte, self.device()).set_(self.storage(), 0, {bytes});
  return empty({0}, self.scalar_type(), self.device())
      .set_(whole.clone().storage(), self.storage_offset(), self.sizes(), self.strides());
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
  m.impl("empty.memory_format", TORCH_FN(aten_empty));
  m.impl("empty_strided", TORCH_FN(aten_empty_strided));
  m.impl("empty_like", TORCH_FN(aten_empty_like));
  m.impl("contiguous", TORCH_FN(aten_contiguous));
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
  m.impl("copy_", TORCH_FN(copy));
  m.impl("_to_copy", TORCH_FN(to_copy));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("contiguous", TORCH_FN(aten_contiguous));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

// PyTorch sends requests for quint4x2 here.
TORCH_LIBRARY_IMPL(aten, QuantizedPrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(aten_empty));
  m.impl("empty_strided", TORCH_FN(aten_empty_strided));
  m.impl("_to_copy", TORCH_FN(to_copy));
  m.impl("copy_", TORCH_FN(copy));
}

}  // namespace foothill::npu
