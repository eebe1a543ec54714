#pragma once

#include <cstddef>

#include "foothill/isa.h"
#include "kernels/attention/row_kernels.h"
#include "kernels/convolution/steps.h"
#include "kernels/elementwise/sink_steps.h"
#include "kernels/elementwise/strip_steps.h"
#include "kernels/elementwise/tile_steps.h"
#include "kernels/gemm/microkernel.h"
#include "kernels/quantize/steps.h"
#include "kernels/quantize/weight_kernels.h"
#include "kernels/random/draw_steps.h"
#include "kernels/ranking/ranking_steps.h"
#include "kernels/reduction/fold_steps.h"
#include "kernels/rowwise/adam_steps.h"
#include "kernels/rowwise/element_steps.h"
#include "kernels/rowwise/norm_steps.h"
#include "kernels/rowwise/softmax_steps.h"

namespace foothill {

inline constexpr std::size_t kIsaCount = 5;

/// Everything that one tier does differently from another. Code outside the `isa` folders is
/// compiled once, and reaches vector instructions only through this table.
struct KernelTable {
  /// Converts `count` elements through float32. Integer outputs round to even and saturate.
  void (*convert)(const void* in, DType from, void* out, DType to, std::int64_t count);
  GemmTable gemm;
  AttentionTable attention;
  ConvolutionTable convolution;
  QuantizeTable quantize;
  TileTable tile;
  FoldTable fold;
  WeightTable weights;
  DrawTable random;
  NormTable norm;
  SoftmaxTable softmax;
  RankingTable ranking;
  AdamTable adam;
  ElementTable element;
  StripTable strip;
  SinkTable sink;
};

/// Throws if this machine cannot run the tier.
const KernelTable& kernel_table(Isa isa);

/// Throws an Error that names `source` if this machine cannot run the tier.
void require_available(const char* source, Isa isa);

}  // namespace foothill
