// What the gated linear units share.

#pragma once

#include <c10/util/accumulate.h>

#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::glu {

inline c10::SymDimVector halved_shape(const Call& call, const char* name, const Tensor& x,
                                      std::int64_t dim) {
  c10::SymDimVector shape(x.sym_sizes());
  call.require(shape[dim] > 0 && shape[dim] % 2 == 0, name, " must have an even size above 0 ",
               "along dim ", dim, ", but got shape ", x.sym_sizes());
  shape[dim] /= 2;
  return shape;
}

/// A contiguous tensor as rows whose halves are those along `dim`.
inline Matrix rows_from(const Tensor& x, std::int64_t dim) {
  return rows_of(x, c10::multiply_integers(x.sizes().slice(dim)));
}

}  // namespace foothill::npu::glu
