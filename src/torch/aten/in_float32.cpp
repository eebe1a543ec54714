#include "torch/aten/in_float32.h"

#include <torch/library.h>

#include "torch/device/fallback/direct.h"
#include "torch/device/fallback/widening.h"

namespace foothill::npu {
namespace {

/// Whether the first argument is in half precision, and a `weight` is in another dtype.
bool has_mixed_weight(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const c10::ScalarType dtype = arguments.front().toTensor().scalar_type();
  const auto weight = op.schema().argumentIndexWithName("weight");
  return c10::isReducedFloatingType(dtype) && weight && arguments[*weight].isTensor() &&
         arguments[*weight].toTensor().defined() &&
         arguments[*weight].toTensor().scalar_type() != dtype;
}

}  // namespace

void run_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::ScalarType dtype = arguments_of(op, stack).front().toTensor().scalar_type();
  if (!c10::isReducedFloatingType(dtype) || has_mixed_weight(op, stack))
    return run_on_host(op, stack);
  if (run_direct_if_narrow(op, stack)) return;
  call_in_float32(op.schema(), dtype, stack,
                  [&](torch::jit::Stack* wide) { run_on_host(op, wide); });
}

// These need nothing else. The files of other subjects add theirs.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name :
       {"col2im", "embedding_dense_backward", "grid_sampler_2d", "grid_sampler_2d_backward",
        "grid_sampler_3d", "grid_sampler_3d_backward", "upsample_linear1d", "upsample_linear1d.out",
        "upsample_linear1d_backward", "upsample_trilinear3d", "upsample_trilinear3d.out"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_float32>());
  }
}

}  // namespace foothill::npu
