// Tensors as the arrays of the elementwise kernels, and copies between them.

#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/elementwise/strided.h"

namespace foothill::npu {

inline bool is_16_bit_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16;
}

inline bool is_kernel_float(c10::ScalarType dtype) {
  return dtype == at::kFloat || is_16_bit_float(dtype);
}

/// Whether a tensor has elements, and they lie in host memory just as its strides say.
bool is_strided_array(const at::Tensor& tensor);

/// Broadcast to `rank` dimensions.
StridedArray array_of(const at::Tensor& tensor, std::size_t rank);
inline StridedArray array_of(const at::Tensor& tensor) { return array_of(tensor, tensor.dim()); }

/// Whether no dimension of `out` is broadcast, so that threads may write it.
bool is_writable(const at::Tensor& out);

/// Whether `in` is `out` itself or lies apart from it, so that elements may go in any order.
bool may_read_while_writing(const at::Tensor& in, const at::Tensor& out);

/// `out.copy_(in)`, without its checks and notes. False, with nothing done, for a copy that needs
/// PyTorch's kernel.
bool copy_elements(const at::Tensor& out, const at::Tensor& in);

}  // namespace foothill::npu
