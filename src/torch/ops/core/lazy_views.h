// Tensors whose bytes are not their values: lazily negated or conjugated views, and the zero
// tensors that have no bytes at all.

#pragma once

#include "torch/ops/core/definition.h"

namespace foothill::npu {

inline constexpr c10::DispatchKeySet kLazyKeys{
    c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};

/// The kernel for those keys. It gives the operator plain tensors, and copies back what it writes.
///
/// PyTorch's own fallback takes the first result for the written argument without looking. For an
/// operator that returns nothing, that is a dead slot of the stack, whose tensor it releases again.
void call_with_plain_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);

}  // namespace foothill::npu
