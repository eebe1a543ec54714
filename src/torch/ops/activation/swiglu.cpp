// SwiGLU: silu(first half) * second half.

#include <c10/util/accumulate.h>

#include "kernels/rowwise/activation.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::swiglu_ops {
namespace {

struct Halves {
  explicit Halves(const Call& call)
      : self(call.tensor("self", kFloats, 1, kMaxRank)),
        dim(call.integer("dim")),
        shape(self.sym_sizes()) {
    call.check_not_empty("self", self);
    call.require<c10::IndexError>(dim >= -self.dim() && dim < self.dim(), "dim must be from ",
                                  -self.dim(), " to ", self.dim() - 1, ", but got ", dim);
    c10::SymInt& size = shape[dim < 0 ? dim + self.dim() : dim];
    call.require(size % 2 == 0, "self must have an even size along dim ", dim, ", but got shape ",
                 self.sym_sizes());
    size /= 2;
  }

  /// Rows whose halves are those along `dim`.
  Matrix rows() {
    self = self.contiguous();
    return rows_of(self,
                   c10::multiply_integers(self.sizes().slice(dim < 0 ? dim + self.dim() : dim)));
  }

  Tensor self;
  std::int64_t dim;
  c10::SymDimVector shape;  ///< Of one half.
};

Results forward(const Call& call) {
  Halves in(call);
  const Tensor y = call.empty(in.shape, in.self.scalar_type());
  if (call.has_values()) swiglu(in.rows(), output_data(y), kernel_context());
  return {y};
}

Results backward(const Call& call) {
  Halves in(call);
  const Tensor dy = call.shaped("grad_output", {in.self.scalar_type()}, {in.shape});
  const Tensor dx = call.empty_like(in.self);
  if (!call.has_values()) return {dx};
  swiglu_backward(in.rows(), dy.contiguous().const_data_ptr(), output_data(dx), kernel_context());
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
}  // namespace foothill::npu::swiglu_ops
