#include "torch/ops/attention/layout.h"

namespace foothill::npu::attention {
namespace {

std::int64_t elements_per_word(const Tensor& tensor) {
  return tensor.scalar_type() == at::kInt ? 8 : 1;
}

/// A copy in which whatever was broadcast still is, but for the last axis.
Tensor with_dense_rows(const Tensor& tensor) {
  Tensor distinct = tensor;
  for (std::int64_t axis = 0; axis + 1 < tensor.dim(); ++axis) {
    if (tensor.stride(axis) == 0) distinct = distinct.slice(axis, 0, 1);
  }
  return distinct.contiguous().expand(tensor.sizes());
}

}  // namespace

Extents extents_of(const Call& call, const char* name, const Tensor& tensor,
                   std::string_view layout, std::int64_t heads) {
  call.require(tensor.dim() == std::ssize(layout), "in the layout ", layout, ", ", name,
               " must have ", layout.size(), " dimensions, but got shape ", tensor.sym_sizes());
  Extents extents{.heads = heads, .width = elements_per_word(tensor)};
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    const c10::SymInt size = tensor.sym_size(axis);
    const char letter = layout[axis];
    if (letter == 'B' || letter == 'P') {
      extents.batch = size;
    } else if (letter == 'S' || letter == 'T') {
      extents.tokens = size;
    } else if (letter == 'N') {
      call.require(size == heads, "in the layout ", layout, ", ", name, " must have ", heads,
                   " heads, but got shape ", tensor.sym_sizes());
    } else {
      extents.width *= size.guard_int(__FILE__, __LINE__);
    }
  }
  if (layout.ends_with('H')) {
    call.require(extents.width % heads == 0, "the last dimension of ", name, " must divide into ",
                 heads, " heads, but got shape ", tensor.sym_sizes());
    extents.width /= heads;
  }
  return extents;
}

c10::SymDimVector sizes_of(const Extents& extents, std::string_view layout) {
  c10::SymDimVector sizes;
  for (const char letter : layout) {
    if (letter == 'B' || letter == 'P') sizes.push_back(extents.batch);
    if (letter == 'S' || letter == 'T') sizes.push_back(extents.tokens);
    if (letter == 'N') sizes.emplace_back(extents.heads);
    if (letter == 'D') sizes.emplace_back(extents.width);
    if (letter == 'H') sizes.emplace_back(extents.heads * extents.width);
  }
  return sizes;
}

Grid::Grid(const Tensor& tensor, std::string_view layout, std::int64_t heads) : tensor_(tensor) {
  if (!tensor.defined()) return;
  const bool has_rows = layout.ends_with('D') || layout.ends_with('H');
  if (has_rows && tensor.size(-1) > 1 && tensor.stride(-1) != 1) tensor_ = with_dense_rows(tensor);
  // To the kernel, a page stride of 0 means no pages.
  if (layout.starts_with('P') && tensor_.stride(0) == 0) tensor_ = tensor_.contiguous();

  const std::int64_t per_word = elements_per_word(tensor);
  // Only the grids of new outputs are written through.
  data_ = static_cast<std::byte*>(const_cast<void*>(tensor_.const_data_ptr()));
  bits_ = 8 * tensor.element_size() / per_word;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    const std::int64_t stride = tensor.size(axis) == 1 ? 0 : tensor_.stride(axis) * per_word;
    const char letter = layout[axis];
    if (letter == 'B') batch_stride_ = stride;
    if (letter == 'P') page_stride_ = stride == 0 ? per_word : stride;
    if (letter == 'S' || letter == 'T') token_stride_ = stride;
    if (letter == 'N') head_stride_ = stride;
    if (letter == 'H') head_stride_ = tensor.size(axis) * per_word / heads;
  }
}

Grid Grid::from_last_row() const {
  Grid grid = *this;
  grid.data_ += ((tensor_.size(-2) - 1) * token_stride_ + tensor_.size(-1) - 1) * bits_ / 8;
  grid.token_stride_ = -1;
  return grid;
}

}  // namespace foothill::npu::attention
