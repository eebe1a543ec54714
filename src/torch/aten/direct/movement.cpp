// Operators that only move elements.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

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

/// Of each row of `length` items, takes `count`. Indices start `index_stride` further on each time.
struct Picks {
  std::int64_t rows;
  std::int64_t length;
  std::int64_t count;
  std::int64_t index_stride;
};

/// Returns false if an index is out of range. Size is that of an item, as a constant if it is
/// small.
template <class Size>
bool pick(const Picks picks, Size size, const std::byte* in, const std::int64_t* indices,
          std::byte* out) {
  std::atomic<bool> in_range = true;
  const double cycles = 1 + 0.2 * static_cast<double>(size);
  const auto pick_range = [=, &in_range](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin / picks.count; row * picks.count < end; ++row) {
      const std::int64_t* wanted = indices + row * picks.index_stride;
      const std::byte* from = in + row * picks.length * size;
      std::byte* to = out + row * picks.count * size;
      const auto length = static_cast<std::uint64_t>(picks.length);
      const std::int64_t last = std::min(picks.count, end - row * picks.count);
      for (auto i = std::max<std::int64_t>(0, begin - row * picks.count); i < last; ++i) {
        if (static_cast<std::uint64_t>(wanted[i]) >= length) return in_range.store(false);
        std::memcpy(to + i * size, from + wanted[i] * size, size);
      }
    }
  };
  for_each_range(kernel_context(), picks.rows * picks.count, cycles, pick_range);
  return in_range;
}

DirectResults picked(const DirectCall& call, const Picks& picks, c10::IntArrayRef sizes) {
  const at::Tensor& x = call.tensor(0);
  if (!is_kernel_float(x.scalar_type()) || !x.is_contiguous() ||
      call.tensor(2).scalar_type() != at::kLong) {
    return {};
  }
  const at::Tensor indices = call.dense(2);
  at::Tensor out = call.result(sizes, x.scalar_type());
  const auto run = [&](auto size) {
    return pick(picks, size, static_cast<const std::byte*>(x.const_data_ptr()),
                indices.const_data_ptr<std::int64_t>(), static_cast<std::byte*>(output_data(out)));
  };
  const auto size = static_cast<std::int64_t>(x.nbytes()) / (picks.rows * picks.length);
  const bool in_range = size == 2   ? run(std::integral_constant<std::int64_t, 2>{})
                        : size == 4 ? run(std::integral_constant<std::int64_t, 4>{})
                                    : run(size);
  return in_range ? DirectResults{std::move(out)} : DirectResults{};
}

DirectResults index_select(const DirectCall& call) {
  const at::Tensor& x = call.tensor(0);
  const std::optional<std::int64_t> axis = axis_of(x, call[1].toInt());
  if (!axis || call.tensor(2).dim() != 1) return {};
  c10::DimVector sizes(x.sizes());
  sizes[*axis] = call.tensor(2).numel();
  const std::int64_t rows = c10::multiply_integers(x.sizes().slice(0, *axis));
  return picked(call, {rows, x.size(*axis), sizes[*axis], 0}, sizes);
}

/// Takes the last dimension only.
DirectResults gather(const DirectCall& call) {
  const at::Tensor& x = call.tensor(0);
  const at::Tensor& index = call.tensor(2);
  const std::int64_t last = x.dim() - 1;
  if (axis_of(x, call[1].toInt()) != last || index.dim() != x.dim() ||
      index.sizes().slice(0, last) != x.sizes().slice(0, last)) {
    return {};
  }
  const std::int64_t count = index.size(last);
  return picked(call, {index.numel() / count, x.size(last), count, count}, index.sizes());
}

const DirectKernels kKernels{
    {"cat", cat},    {"flip", flip},     {"fill_.Scalar", fill},
    {"zero_", zero}, {"gather", gather}, {"index_select", index_select},
};

}  // namespace
}  // namespace foothill::npu::direct::movement
