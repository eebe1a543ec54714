#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <span>

namespace foothill::npu {

/// What a boxed kernel finds on the stack, and what it leaves there.
inline std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                           torch::jit::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}
inline std::span<c10::IValue> results_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return std::span(*stack).last(op.schema().returns().size());
}

/// A boxed npu kernel for any operator that has a CPU kernel, which gets host aliases of the
/// arguments. Tensors may be nested in lists to any depth, and must be on one device. A kernel of
/// direct.h has the first turn.
///
///     m.impl("allreduce_", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// A boxed kernel for an overload whose name ends in `out`, from the one that returns its results.
void run_into_out(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Makes run_on_host the kernel of every operator that has no npu kernel of its own, and does
/// the like for sparse, nested and quantised tensors.
void install_fallback();

}  // namespace foothill::npu
