// bfloat16 products by AVX-512's dot product of pairs, which counts subnormals as 0.

#include "kernels/gemm/target/pair_encodings.h"
#include "kernels/gemm/target/register_tile.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

struct PairArithmetic {
  using Encoding = PairWords<1>;
  using Sum = Floats;
  FOOTHILL_INLINE static Sum step(Sum sum, Words left, Words right) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(left), as<__m512bh>(right));
  }
  FOOTHILL_INLINE static Floats total(Sum sum) { return sum; }
};

}  // namespace

void install_bf16_gemm(KernelTable& table) {
  table.gemm.bfloat16.tiled = register_tile_kernel<PairArithmetic>(256, 2);
}

}  // namespace foothill::FOOTHILL_TARGET
