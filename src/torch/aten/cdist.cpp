// Pairwise distances, as exact as a chip finds them.

#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/cdist_native.h>
#include <torch/library.h>

#include <cmath>

#include "torch/aten/in_float32.h"
#include "torch/device/fallback/fallback.h"

namespace foothill::npu::aten_cdist {
namespace {

/// The chip never finds Euclidean distances by a matrix product, which cancels near zero.
at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, double p,
                 std::optional<std::int64_t> compute_mode) {
  constexpr std::int64_t kWithoutProduct = 2;
  return at::native::cdist(x1, x2, p, p == 2 ? kWithoutProduct : compute_mode);
}

/// The largest difference is found by comparing with the distance, which must not be rounded.
void cdist_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const double p = arguments[3].toDouble();
  if (std::isinf(p) && c10::isReducedFloatingType(arguments[4].toTensor().scalar_type())) {
    arguments[4] = at::_cdist_forward(arguments[1].toTensor().to(at::kFloat),
                                      arguments[2].toTensor().to(at::kFloat), p, std::nullopt);
  }
  run_in_float32(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("cdist", TORCH_FN(cdist));
  m.impl("_cdist_backward", torch::CppFunction::makeFromBoxedFunction<&cdist_backward>());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("cdist", TORCH_FN(cdist)); }

}  // namespace foothill::npu::aten_cdist
