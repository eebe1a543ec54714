#include "torch/ops/core/kernel_call.h"

#include "torch/device/runtime/threads.h"
#include "torch/ops/core/tier.h"

namespace foothill::npu {

Context kernel_context() { return on_torch_threads(current_isa()); }

DType kernel_dtype(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kQUInt4x2:
      return DType::kInt4;
    case at::kChar:
      return DType::kInt8;
    case at::kInt:
      return DType::kInt32;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    default:
      TORCH_CHECK(false, "No kernel reads ", dtype_name(dtype));
  }
}

Vector vector_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const bool shared = tensor.dim() == 0 || tensor.size(-1) == 1;
  return {tensor.const_data_ptr(), kernel_dtype(tensor.scalar_type()),
          shared ? 0 : tensor.stride(-1)};
}

Matrix rows_of(const Tensor& tensor, std::int64_t columns) {
  return {tensor.const_data_ptr(), kernel_dtype(tensor.scalar_type()),
          columns == 0 ? 0 : tensor.numel() / columns, columns};
}

MutableMatrix mutable_rows_of(const Tensor& tensor, std::int64_t columns) {
  const Matrix rows = rows_of(tensor, columns);
  return {output_data(tensor), rows.dtype, rows.rows, columns};
}

Vector advanced(Vector vector, std::int64_t elements) {
  if (vector)
    vector.data = static_cast<const std::byte*>(vector.data) + bytes(vector.dtype, elements);
  return vector;
}

}  // namespace foothill::npu
