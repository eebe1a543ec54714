// From tensors to the kernel library's views.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "foothill/context.h"
#include "foothill/matrix.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"

namespace foothill::npu {

/// The current tier, on PyTorch's threads.
Context kernel_context();

/// Throws for a dtype that no kernel reads.
DType kernel_dtype(c10::ScalarType dtype);

/// The last dimension of a tensor, which one of size 1 broadcasts. None for an undefined tensor.
Vector vector_of(const at::Tensor& tensor);

/// A contiguous tensor as rows of `columns` elements.
Matrix rows_of(const Tensor& tensor, std::int64_t columns);
MutableMatrix mutable_rows_of(const Tensor& tensor, std::int64_t columns);

/// A vector that starts `elements` further on in memory.
Vector advanced(Vector vector, std::int64_t elements);

/// TEMPORARY. A new contiguous tensor on the device of `like`, which may be meta.
at::Tensor new_output(c10::SymIntArrayRef sizes, c10::ScalarType dtype, const at::Tensor& like);

/// A new contiguous tensor with the elements of `view`, even if that is contiguous itself.
inline at::Tensor dense_copy(const at::Tensor& view) {
  return view.clone(at::MemoryFormat::Contiguous);
}

/// TEMPORARY. Registers a kernel that checks devices itself, and for meta tensors only makes its
/// outputs.
template <class Kernel>
torch::CppFunction on_any_device(Kernel kernel) {
  return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel);
}

}  // namespace foothill::npu
