#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

// A twin is the same tensor on the other side of a loan: on the CPU for an npu tensor, and the
// reverse. These functions know the kinds of tensor, so that the loan need not.

namespace foothill::npu {

/// Throws NotImplementedError for a layout that an npu cannot hold.
const c10::Storage& storage_of(const at::Tensor& tensor);

/// A dense, quantised or nested tensor over another storage, on that storage's device.
at::Tensor twin(const at::Tensor& like, c10::Storage storage);

/// Makes `tensor` a twin of `changed` again, over `storage`.
void follow(const at::Tensor& tensor, const at::Tensor& changed, c10::Storage storage);

/// Gives the twin of a COO tensor's indices or values.
using PartTwin = c10::function_ref<at::Tensor(const at::Tensor&)>;

at::Tensor sparse_twin(const at::Tensor& like, PartTwin part_twin);
void follow_sparse(const at::Tensor& tensor, const at::Tensor& changed, PartTwin part_twin);

}  // namespace foothill::npu
