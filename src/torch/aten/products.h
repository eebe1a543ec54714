// PyTorch's products on our GEMM.

#pragma once

#include "torch/device/fallback/fallback.h"

namespace foothill::npu {

/// The ranks of the two factors, and what becomes of a batch.
enum class ProductForm : std::uint8_t {
  kVectors,
  kMatrixByVector,
  kMatrices,
  kBatches,
  kSummedBatches
};

/// Runs `mm(a, b)` or `addmm(self, a, b, beta, alpha)` of the given form, or its `out` or in-place
/// overload. Bad arguments, and the few products at which it is faster, go to PyTorch's CPU kernel.
void run_on_gemm(ProductForm form, const c10::OperatorHandle& op, torch::jit::Stack* stack);

bool is_cube_float(c10::ScalarType dtype);

/// Whether a kernel can read `tensor`, and it has the dtype and the npu of `first`.
bool is_plain_like(const at::Tensor& tensor, const at::Tensor& first);

}  // namespace foothill::npu
