// Puts the metadata of any kind of tensor over other bytes, which may be on another device.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace foothill::npu {

/// Throws NotImplementedError for a layout that an npu cannot hold.
const c10::Storage& storage_of(const at::Tensor& tensor);

/// A dense, quantised or nested tensor over another storage, on that storage's device.
at::Tensor with_storage(const at::Tensor& like, c10::Storage storage);

/// Gives `tensor` the metadata of `changed`, over `storage`.
void copy_metadata(const at::Tensor& tensor, const at::Tensor& changed, c10::Storage storage);

/// Gives what stands for a COO tensor's indices or values in the other tensor.
using MapPart = c10::function_ref<at::Tensor(const at::Tensor&)>;

at::Tensor with_sparse_parts(const at::Tensor& like, MapPart map_part);
void copy_sparse_metadata(const at::Tensor& tensor, const at::Tensor& changed, MapPart map_part);

}  // namespace foothill::npu
