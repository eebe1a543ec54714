#include "torch/ops/rope/rotation.h"

#include "kernels/rowwise/rotary.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {
namespace rotation {
namespace {

std::array<std::int64_t, 3> row_strides(const Tensor& tensor) {
  std::array<std::int64_t, 3> strides{};
  for (std::int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1) strides[dim + 4 - tensor.dim()] = tensor.stride(dim);
  }
  return strides;
}

void write(const Tensor& x, const Tensor& cos, const Tensor& sin, std::string_view mode,
           bool deinterleaves, const Tensor& out) {
  void* target = output_data(out);
  const std::array in{with_dense_rows(x), with_dense_rows(cos), with_dense_rows(sin)};
  const auto grid = [](const Tensor& tensor) {
    return RowGrid<const void>{tensor.const_data_ptr(), row_strides(tensor)};
  };
  rotate({.dtype = kernel_dtype(x.scalar_type()),
          .sizes = {x.dim() == 4 ? x.size(0) : 1, x.size(-3), x.size(-2)},
          .width = cos.size(-1),
          .span = span_of(mode, cos.size(-1)).expect_int(),
          .x = grid(in[0]),
          .cos = grid(in[1]),
          .sin = grid(in[2]),
          .out = {target, row_strides(out)},
          .deinterleaves = deinterleaves},
         kernel_context());
}

}  // namespace
}  // namespace rotation

void write_rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, std::string_view mode,
                   const Tensor& out) {
  rotation::write(x, cos, sin, mode, /*deinterleaves=*/false, out);
}

Tensor interleave_rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  Tensor out = x.new_empty(x.sizes());
  if (x.numel() == 0) return out;
  rotation::write(x, cos.to(x.scalar_type()), sin.to(x.scalar_type()), "half",
                  /*deinterleaves=*/true, out);
  return out;
}

}  // namespace foothill::npu
