// Softmax along the last dimension.

#include "kernels/rowwise/softmax.h"
#include "torch/aten/direct/axes.h"
#include "torch/device/fallback/direct.h"
#include "torch/device/memory/strided_arrays.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::direct::row_softmax {
namespace {

bool is_along_rows(const at::Tensor& x, const c10::IValue& dim) {
  return is_kernel_float(x.scalar_type()) && axis_of(x, dim.toInt()) == x.dim() - 1;
}

/// For arguments `self, dim, half_to_float`.
template <bool kIsLog>
DirectResults forward(const DirectCall& call) {
  const at::Tensor& x = call.tensor(0);
  const bool widens = call[2].toBool();
  if (!is_along_rows(x, call[1]) || (widens && !is_16_bit_float(x.scalar_type()))) return {};
  at::Tensor out = call.result(x.sizes(), widens ? at::kFloat : x.scalar_type());
  const at::Tensor dense = call.dense(0);
  const Matrix rows = rows_of(dense, x.size(-1));
  if constexpr (kIsLog) {
    log_softmax(rows, mutable_rows_of(out, rows.columns), kernel_context());
  } else {
    softmax({rows}, mutable_rows_of(out, rows.columns), kernel_context());
  }
  return {std::move(out)};
}

const DirectKernels kKernels{{"_softmax", forward<false>}, {"_log_softmax", forward<true>}};

}  // namespace
}  // namespace foothill::npu::direct::row_softmax
