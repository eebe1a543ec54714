#include "torch/device/memory/strided_arrays.h"

#include <ATen/ExpandUtils.h>

#include "torch/device/memory/output_data.h"
#include "torch/device/runtime/threads.h"

namespace foothill::npu {
namespace {

DType array_dtype(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return DType::kFloat32;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kInt:
      return DType::kInt32;
    default:
      return DType::kInt8;
  }
}

bool has_kernel_cast(c10::ScalarType from, c10::ScalarType to) {
  if (from == to) return c10::elementSize(from) <= sizeof(std::uint64_t) && !c10::isQIntType(from);
  return (is_kernel_float(from) || from == at::kBool) &&
         (is_kernel_float(to) || to == at::kBool || to == at::kInt);
}

std::uintptr_t first_byte(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
}

std::uintptr_t last_byte(const at::Tensor& tensor) {
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return first_byte(tensor) + elements * tensor.itemsize() - 1;
}

}  // namespace

bool is_strided_array(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kOtherKinds({DispatchKey::Quantized, DispatchKey::NestedTensor,
                                             DispatchKey::Conjugate, DispatchKey::Negative,
                                             DispatchKey::ZeroTensor, DispatchKey::Functionalize});
  return (tensor.is_privateuseone() || tensor.is_cpu()) && tensor.layout() == c10::kStrided &&
         !tensor.key_set().has_any(kOtherKinds) && tensor.numel() > 0 &&
         tensor.dim() <= std::int64_t{kMaxRank} && tensor.has_storage() &&
         tensor.storage().data() != nullptr;
}

StridedArray array_of(const at::Tensor& tensor, std::size_t rank) {
  StridedArray array{tensor.const_data_ptr(),
                     array_dtype(tensor.scalar_type()),
                     static_cast<int>(tensor.itemsize()),
                     {}};
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    array.strides[rank - sizes.size() + i] = sizes[i] == 1 ? 0 : strides[i];
  }
  return array;
}

bool is_writable(const at::Tensor& out) {
  if (out.is_contiguous()) return true;
  for (std::int64_t axis = 0; axis < out.dim(); ++axis) {
    if (out.stride(axis) == 0 && out.size(axis) > 1) return false;
  }
  return true;
}

bool may_read_while_writing(const at::Tensor& in, const at::Tensor& out) {
  if (first_byte(in) < first_byte(out)) return last_byte(in) < first_byte(out);
  if (first_byte(out) < first_byte(in)) return last_byte(out) < first_byte(in);
  return in.dtype() == out.dtype() && in.sizes() == out.sizes() && in.strides() == out.strides() &&
         out.is_non_overlapping_and_dense();
}

bool copy_elements(const at::Tensor& out, const at::Tensor& in) {
  if (!is_strided_array(out) || !is_strided_array(in) ||
      !has_kernel_cast(in.scalar_type(), out.scalar_type()) ||
      !at::is_expandable_to(in.sizes(), out.sizes()) || !is_writable(out) ||
      !may_read_while_writing(in, out)) {
    return false;
  }
  output_data(out);
  // Every tier copies and rounds alike.
  copy_strided(out.sizes(), array_of(in, out.dim()), array_of(out),
               on_torch_threads(default_isa()));
  return true;
}

}  // namespace foothill::npu
