#include "kernels/random/draw.h"

#include "kernels/table.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {

void draw(Distribution distribution, std::uint64_t key, DType dtype, void* out, std::int64_t count,
          const Context& context) {
  const DrawTable& steps = kernel_table(context.isa).random;
  for_each_range(context, ceil_div(count, kDrawGroup), 3 * kDrawGroup, [&](auto begin, auto end) {
    const std::int64_t first = begin * kDrawGroup;
    steps.draw(distribution, key, first, smaller(end * kDrawGroup, count) - first, dtype,
               static_cast<std::byte*>(out) + bytes(dtype, first));
  });
}

}  // namespace foothill
