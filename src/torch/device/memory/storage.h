#pragma once

#include <c10/core/Storage.h>

#include <cstddef>

#include "torch/device/memory/format.h"

namespace foothill::npu {

class WriteLog;

/// An npu storage that owns `data` and can hold a format and packed copies.
c10::Storage make_storage(c10::DataPtr data, std::size_t bytes, Format format);

/// A resizable CPU storage over the same bytes. While it lives, they stay valid whatever becomes of
/// `owner`, and no packed copy of them is used. If it hands out a mutable pointer, those are
/// dropped.
c10::Storage host_alias(const c10::Storage& owner);

/// Gives the bytes of `host` to `owner`, in place of its own, and leaves `host` an alias of them.
/// They are copied only if they do not lie in the workspace of the owner's device.
void take_over(const c10::Storage& owner, const c10::Storage& host);

/// Reallocates, keeping as many of the bytes as fit.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

/// Call it before PyTorch's own code may reallocate the storage.
void prepare_to_resize(const c10::Storage& storage);

void drop_packed_copies(const c10::Storage& storage);

/// Notes that a new result is row-major as on a chip, where the CPU's would be permuted.
void mark_reordered(const at::Tensor& result);
bool is_reordered(const at::Tensor& tensor);

/// Null for a storage that no npu allocated.
WriteLog* write_log(const c10::Storage& storage);

/// Makes PyTorch use our allocator and our kind of storage for the device.
void install_storage();

}  // namespace foothill::npu
