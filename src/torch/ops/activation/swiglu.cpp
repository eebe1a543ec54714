// SwiGLU: silu(first half) * second half.

#include "kernels/rowwise/activation.h"
#include "torch/ops/activation/glu.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::glu::swiglu_ops {
namespace {

std::int64_t checked_dim(const Call& call, const Tensor& x) {
  const std::int64_t dim = call.integer("dim");
  call.require<c10::IndexError>(dim >= -x.dim() && dim < x.dim(), "dim must be from ", -x.dim(),
                                " to ", x.dim() - 1, ", but got ", dim);
  return dim < 0 ? dim + x.dim() : dim;
}

Results forward(const Call& call) {
  const Tensor x = nonempty(call, "self", kFloats);
  const std::int64_t dim = checked_dim(call, x);
  const Tensor y = call.empty(halved_shape(call, "self", x, dim), x.scalar_type());
  if (call.has_values()) swiglu(rows_from(x.contiguous(), dim), output_data(y), kernel_context());
  return {y};
}

Results backward(const Call& call) {
  const Tensor x = nonempty(call, "self", kFloats);
  const std::int64_t dim = checked_dim(call, x);
  const Tensor dy =
      call.shaped("grad_output", {x.scalar_type()}, {halved_shape(call, "self", x, dim)});
  const Tensor dx = call.empty_like(x);
  if (!call.has_values()) return {dx};
  gate_rows_backward({}, rows_from(x.contiguous(), dim), nullptr, dy.contiguous().const_data_ptr(),
                     output_data(dx), kernel_context());
  return {dx};
}

const Operators kOperators{
    {.schema = "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
     .run = forward,
     .gradient = Backward{"npu_swiglu_backward", "self", "grad_output=grad"},
     .tuned = true},
    {.schema = "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
     .run = backward,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::glu::swiglu_ops
