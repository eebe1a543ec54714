#include "kernels/rowwise/rotary.h"

#include "kernels/table.h"
#include "support/parallel.h"

namespace foothill {

void rotate(const Rotation& rotation, const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const auto& sizes = rotation.sizes;
  const std::int64_t rows = sizes[0] * sizes[1] * sizes[2];
  if (rows == 0 || rotation.width == 0) return;
  const std::int64_t element_bytes = bytes(rotation.dtype, 1);
  const double cycles = 30 + 0.5 * static_cast<double>(rotation.width);
  for_each_range(context, rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    std::array index{begin / sizes[2] / sizes[1], begin / sizes[2] % sizes[1], begin % sizes[2]};
    const auto row_of = [&]<class Void>(const RowGrid<Void>& grid) {
      using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
      const auto& strides = grid.strides;
      return static_cast<Byte*>(grid.data) +
             element_bytes *
                 (index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]);
    };
    for (std::int64_t row = begin; row < end; ++row) {
      RotaryRow at{row_of(rotation.x), row_of(rotation.cos), row_of(rotation.sin),
                   row_of(rotation.out)};
      if (rotation.deinterleaves) {
        steps.deinterleave(rotation.dtype, at.x, at.out, rotation.width / 2);
        at.x = at.out;
      }
      steps.rotate(rotation.dtype, at, rotation.span, rotation.width);
      for (int axis = 2; ++index[axis] == sizes[axis] && axis > 0; --axis) index[axis] = 0;
    }
  });
}

}  // namespace foothill
