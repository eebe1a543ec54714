// Matrix products of half-precision operands with a float32 result, which the CPU lacks.

#include <torch/library.h>

#include "torch/device/fallback/fallback.h"

namespace foothill::npu::aten_matmul_out_dtype {
namespace {

using at::Tensor;

/// The operands' own dtype or float32, which are the two that `out_dtype` may be.
Tensor as_result(const Tensor& operand, const Tensor& other, c10::ScalarType out_dtype) {
  TORCH_CHECK(operand.dtype() == other.dtype(), "matmul with out_dtype: expected operands of one ",
              "dtype, but got ", operand.dtype(), " and ", other.dtype());
  TORCH_CHECK(out_dtype == operand.scalar_type() ||
                  (out_dtype == at::kFloat && c10::isReducedFloatingType(operand.scalar_type())),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, but got ",
              out_dtype, " for ", operand.dtype());
  return operand.to(out_dtype);
}

Tensor mm(const Tensor& a, const Tensor& b, c10::ScalarType dtype) {
  return as_result(a, b, dtype).mm(b.to(dtype));
}

Tensor bmm(const Tensor& a, const Tensor& b, c10::ScalarType dtype) {
  return as_result(a, b, dtype).bmm(b.to(dtype));
}

Tensor addmm(const Tensor& self, const Tensor& a, const Tensor& b, c10::ScalarType dtype,
             const c10::Scalar& beta, const c10::Scalar& alpha) {
  return self.to(dtype).addmm(as_result(a, b, dtype), b.to(dtype), beta, alpha);
}

Tensor baddbmm(const Tensor& self, const Tensor& a, const Tensor& b, c10::ScalarType dtype,
               const c10::Scalar& beta, const c10::Scalar& alpha) {
  return self.to(dtype).baddbmm(as_result(a, b, dtype), b.to(dtype), beta, alpha);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("mm.dtype", TORCH_FN(mm));
  m.impl("bmm.dtype", TORCH_FN(bmm));
  m.impl("addmm.dtype", TORCH_FN(addmm));
  m.impl("baddbmm.dtype", TORCH_FN(baddbmm));
  for (const char* name :
       {"mm.dtype_out", "bmm.dtype_out", "addmm.dtype_out", "baddbmm.dtype_out"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_into_out>());
  }
}

}  // namespace foothill::npu::aten_matmul_out_dtype
