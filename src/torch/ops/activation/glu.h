// What the gated linear units share.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu::glu {

/// What passes through the activation, and what multiplies it.
struct Halves {
  Tensor gate;
  Tensor linear;
};

inline c10::SymDimVector halved_shape(const Call& call, const char* name, const Tensor& x,
                                      std::int64_t dim) {
  c10::SymDimVector shape(x.sym_sizes());
  call.require(shape[dim] > 0 && shape[dim] % 2 == 0, name, " must have an even size above 0 ",
               "along dim ", dim, ", but got shape ", x.sym_sizes());
  shape[dim] /= 2;
  return shape;
}

inline Halves split(const Tensor& x, std::int64_t dim, bool gate_first) {
  const Tensors parts = x.chunk(2, dim);
  return {parts[gate_first ? 0 : 1], parts[gate_first ? 1 : 0]};
}

}  // namespace foothill::npu::glu
