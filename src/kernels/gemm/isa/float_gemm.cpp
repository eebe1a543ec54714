// Float products by fused multiply-add. The 16-bit types are widened, exactly, as they are read.

#include "kernels/gemm/isa/few_rows.h"
#include "kernels/gemm/isa/pack_floats.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

struct FloatArithmetic {
  using Encoding = FloatWords;
  using Sum = Floats;
  FOOTHILL_INLINE static Sum step(Sum sum, Words left, Words right) {
    return multiply_add(as<Floats>(left), as<Floats>(right), sum);
  }
  FOOTHILL_INLINE static Floats total(Sum sum) { return sum; }
};

}  // namespace

void install_float_gemm(KernelTable& table) {
  GemmFamily family{
      .tiled = register_tile_kernel<FloatArithmetic>(256, 2),
      .direct =
          direct_kernel<FloatArithmetic, DType::kFloat16, DType::kBFloat16, DType::kFloat32>(1)};
  family.tiled.pack_left = pack_left_floats<kTileRows>;
  family.tiled.pack_right = pack_right_floats;
  // Dot products of three rows at a time fall behind the tiles sooner than those of four.
  family.direct.max_dot_rows = 4 * kDotTileRows;
  table.gemm.float16 = table.gemm.bfloat16 = table.gemm.float32 = family;
}

}  // namespace foothill::FOOTHILL_TARGET
