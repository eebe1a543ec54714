// Operators that only move elements.

#include <optional>

#include "support/memory.h"
#include "support/parallel.h"
#include "torch/aten/direct/axes.h"
#include "torch/aten/direct/pointwise.h"
#include "torch/device/memory/strided_arrays.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::direct::movement {
namespace {

bool is_movable(const at::Tensor& tensor) {
  return tensor.itemsize() <= sizeof(std::uint64_t) && !c10::isQIntType(tensor.scalar_type());
}

void advance(StridedArray& array, std::int64_t axis, std::int64_t steps) {
  array.data =
      static_cast<const std::byte*>(array.data) + steps * array.strides[axis] * array.bytes;
}

DirectResults cat(const DirectCall& call) {
  const c10::ArrayRef<c10::IValue> parts = call[0].toListRef();
  const at::Tensor& first = parts.front().toTensor();
  const std::optional<std::int64_t> axis = axis_of(first, call[1].toInt());
  if (!axis || !is_movable(first)) return {};
  c10::DimVector sizes(first.sizes());
  std::int64_t total = 0;
  for (const c10::IValue& value : parts) {
    const at::Tensor& part = value.toTensor();
    if (part.dtype() != first.dtype() || part.dim() != first.dim()) return {};
    total += sizes[*axis] = part.size(*axis);
    if (part.sizes() != c10::IntArrayRef(sizes)) return {};
  }
  sizes[*axis] = total;
  at::Tensor out = call.result(sizes, first.scalar_type());
  StridedArray place = array_of(out);
  const Context context = kernel_context();
  for (const c10::IValue& value : parts) {
    const at::Tensor& part = value.toTensor();
    copy_strided(part.sizes(), array_of(part), place, context);
    advance(place, *axis, part.size(*axis));
  }
  return {std::move(out)};
}

DirectResults flip(const DirectCall& call) {
  const at::Tensor& x = call.tensor(0);
  const std::optional<Axes> axes = axes_of(x, call[1].toDimVector());
  if (!axes || !is_kernel_float(x.scalar_type())) return {};
  StridedArray reversed = array_of(x);
  for (std::int64_t axis = 0; axis < x.dim(); ++axis) {
    if (!axes->test(axis)) continue;
    advance(reversed, axis, x.size(axis) - 1);
    reversed.strides[axis] *= -1;
  }
  at::Tensor out = call.result(x.sizes(), x.scalar_type());
  copy_strided(x.sizes(), reversed, array_of(out), kernel_context());
  return {std::move(out)};
}

template <class Element>
DirectResults fill_with(const at::Tensor& self, Element element) {
  const StridedArray out = array_of(self);
  copy_strided(self.sizes(), {&element, out.dtype, out.bytes, {}}, out, kernel_context());
  return {self};
}

DirectResults fill(const DirectCall& call) {
  const at::Tensor& self = call.tensor(0);
  if (!is_kernel_float(self.scalar_type()) || (!call[1].isDouble() && !call[1].isInt())) return {};
  const double given = call[1].toScalar().toDouble();
  if (!fits(given, self.scalar_type())) return {};
  const auto real = static_cast<float>(given);
  if (self.scalar_type() == at::kFloat) return fill_with(self, real);
  if (self.scalar_type() == at::kHalf) return fill_with(self, at::Half(real));
  return fill_with(self, at::BFloat16(real));
}

DirectResults zero(const DirectCall& call) {
  return is_kernel_float(call.tensor(0).scalar_type()) ? fill_with(call.tensor(0), 0.0F)
                                                       : DirectResults{};
}

/// Takes factors of 1 and 2, where both roundings pick the same element. The arguments are `self,
/// output_size`, and a scale for each of those sizes.
DirectResults upsample_nearest(const DirectCall& call) {
  const at::Tensor& x = call.tensor(0);
  c10::DimVector sizes = call[1].toDimVector();
  if (!is_16_bit_float(x.scalar_type()) || !x.is_contiguous() || x.dim() != std::ssize(sizes) + 2 ||
      call.arguments.size() != sizes.size() + 2) {
    return {};
  }
  sizes.insert(sizes.begin(), {x.size(0), x.size(1)});
  for (std::int64_t axis = 2; axis < x.dim(); ++axis) {
    const int factor = axis + 1 < x.dim() && sizes[axis] == x.size(axis) ? 1 : 2;
    if (sizes[axis] != factor * x.size(axis)) return {};
    if (!call[axis].isNone() && call[axis].toDouble() != factor) return {};
  }
  at::Tensor out = call.result(sizes, x.scalar_type());
  // A doubled element is one 32-bit word, and the copies of a row are a broadcast dimension.
  const Scratch doubled(2 * static_cast<std::int64_t>(x.nbytes()));
  const auto* from = static_cast<const std::uint16_t*>(x.const_data_ptr());
  const Context context = kernel_context();
  for_each_range(context, x.numel(), 1,
                 [from, to = doubled.data<std::uint32_t>()](auto begin, auto end) {
                   for (std::int64_t i = begin; i < end; ++i) to[i] = from[i] * 0x10001U;
                 });
  c10::DimVector shape{x.size(0) * x.size(1)};
  StridedArray rows{doubled.data(), DType::kFloat32, 4, {x.numel() / shape[0]}};
  for (std::int64_t axis = 2, stride = rows.strides[0]; axis < x.dim(); ++axis) {
    rows.strides[shape.size()] = stride /= x.size(axis);
    shape.append({x.size(axis), axis + 1 < x.dim() ? sizes[axis] / x.size(axis) : 1});
  }
  copy_strided(shape, rows, dense_array(output_data(out), DType::kFloat32, shape), context);
  return {std::move(out)};
}

const DirectKernels kKernels{
    {"cat", cat},
    {"flip", flip},
    {"fill_.Scalar", fill},
    {"zero_", zero},
    {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
     "_upsample_nearest_exact2d _upsample_nearest_exact3d",
     upsample_nearest},
};

}  // namespace
}  // namespace foothill::npu::direct::movement
