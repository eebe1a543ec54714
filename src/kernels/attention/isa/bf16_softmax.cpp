#include "kernels/attention/isa/online_softmax.h"
#include "kernels/gemm/isa/pair_encodings.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {

void install_bf16_softmax(KernelTable& table) {
  table.attention.bfloat16_softmax = online_softmax<PairWords<1>>;
}

}  // namespace foothill::FOOTHILL_TARGET
