// From tensors to the kernel library's views.

#pragma once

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
Vector vector_of(const Tensor& tensor);

/// A contiguous tensor as rows of `columns` elements.
Matrix rows_of(const Tensor& tensor, std::int64_t columns);
MutableMatrix mutable_rows_of(const Tensor& tensor, std::int64_t columns);

/// A vector that starts `elements` further on in memory.
Vector advanced(Vector vector, std::int64_t elements);

/// A new contiguous tensor with the elements of `view`, even if that is contiguous itself.
inline Tensor dense_copy(const Tensor& view) { return view.clone(at::MemoryFormat::Contiguous); }

}  // namespace foothill::npu
