// Convolutions: sums in float32, and the depthwise operator that the CPU lacks.

#include <ATen/ops/convolution.h>
#include <torch/library.h>

#include "torch/aten/in_float32.h"
#include "torch/device/fallback/fallback.h"

namespace foothill::npu::aten_convolution {
namespace {

using at::Tensor;

/// Only transposed convolutions sum in half precision on the CPU.
void convolution_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr int kTransposed = 6;
  (arguments_of(op, stack)[kTransposed].toBool() ? run_in_float32 : run_on_host)(op, stack);
}

Tensor conv_depthwise2d(const Tensor& self, const Tensor& weight, c10::IntArrayRef /*kernel_size*/,
                        const std::optional<Tensor>& bias, c10::IntArrayRef stride,
                        c10::IntArrayRef padding, c10::IntArrayRef dilation) {
  return at::convolution(self, weight, bias, stride, padding, dilation, /*transposed=*/false,
                         /*output_padding=*/{0, 0}, /*groups=*/self.size(1));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"convolution", "_convolution"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&convolution_forward>());
  }
  for (const char* name :
       {"_nnpack_spatial_convolution", "convolution_backward", "slow_conv_transpose2d",
        "slow_conv_transpose2d.out", "slow_conv_transpose3d"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_float32>());
  }
  m.impl("_conv_depthwise2d", TORCH_FN(conv_depthwise2d));
  m.impl("_conv_depthwise2d.out", torch::CppFunction::makeFromBoxedFunction<&run_into_out>());
}

}  // namespace foothill::npu::aten_convolution
