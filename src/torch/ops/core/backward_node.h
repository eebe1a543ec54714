// Autograd for operators with a derivative of their own, without autograd's slow headers.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// The operator `name`, whose kernel has this signature. Calls through it are seen by tracers.
template <class Signature>
c10::TypedOperatorHandle<Signature> typed_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

template <class Signature, class... Arguments>
auto call_below_autograd(const c10::TypedOperatorHandle<Signature>& op,
                         const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(arguments...);
}

/// Whether autograd is recording and wants this input's gradient. Throws for a forward-mode
/// tangent.
bool wants_gradient(const char* op, const at::Tensor& input);

/// Throws if autograd wants the gradient of an argument that upstream's formula leaves out, as the
/// code generated from that formula does.
void check_no_gradient(const char* op, const char* argument, const at::Tensor& input);

/// Whether AOTAutograd or make_fx is turning this thread's calls into a graph.
bool is_tracing_graph();

/// Gives a gradient, or an undefined tensor, for each input. It must capture no tensor.
using SingleBackward = std::function<Tensors(const at::Tensor& gradient, const Tensors& saved)>;

/// How often an operator can be differentiated. With kOnce, a second derivative raises. kAgain says
/// that autograd can follow `backward`, which then must not read a saved statistic.
enum class Differentiable : std::uint8_t { kOnce, kAgain };

/// Records that `op`, a name that lasts, computed `output` from `inputs`. Inputs and saved tensors
/// may be undefined. `captured` lists all that `backward` captures. Compiled autograd reuses a
/// graph when that is the same, and refuses the node without it.
void attach_gradient(const char* op, const at::Tensor& output, const Tensors& inputs,
                     const Tensors& saved, SingleBackward backward,
                     std::optional<std::vector<c10::IValue>> captured = std::nullopt,
                     Differentiable differentiable = Differentiable::kOnce);

/// As SingleBackward, from the gradients of several outputs, of which at least one is defined.
using JointBackward = std::function<Tensors(const Tensors& gradients, const Tensors& saved)>;

/// As attach_gradient. An output that is undefined or holds integers gets no gradient.
void attach_joint_gradient(const char* op, const Tensors& outputs, const Tensors& inputs,
                           const Tensors& saved, JointBackward backward,
                           std::optional<std::vector<c10::IValue>> captured = std::nullopt,
                           Differentiable differentiable = Differentiable::kOnce);

/// Reports a hazard of the kind "argument" when a gradient reaches `output`, if that wants one. For
/// calls that are sound on a chip until their backward pass. The texts must last.
void report_in_backward(const char* op, const at::Tensor& output, const char* reason,
                        const char* remedy);

/// The `captured` of a function that captures nothing.
inline const std::vector<c10::IValue> kNothingCaptured;

}  // namespace foothill::npu
