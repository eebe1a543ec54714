// How the ATB library takes the tensors that it writes.

#pragma once

#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu {

/// Upstream gives most ATB operators the address of an output, and refuses one with gaps.
inline void check_atb_output(const Call& call, const char* name) {
  const Tensor out = call.tensor(name);
  call.require(out.is_contiguous(), name, " must be contiguous, but got shape ", out.sym_sizes(),
               " and strides ", out.sym_strides());
}

/// Those of `torch_npu.atb` are given `out.contiguous()`, so what they write to a copy is lost.
inline Tensor atb_output_or_copy(const Call& call, const char* name, const Tensor& out) {
  if (out.is_contiguous()) return out;
  report_argument(call,
                  c10::str(name, " is not contiguous, so the chip writes a copy and drops it"),
                  "Pass contiguous outputs.");
  return out.contiguous();
}

}  // namespace foothill::npu
