// Autograd for operators with one differentiable output, without autograd's slow headers.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <optional>
#include <vector>

namespace foothill::npu {

using Tensors = std::vector<at::Tensor>;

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

/// Gives a gradient, or an undefined tensor, for each input. It must capture no tensor.
using Backward = std::function<Tensors(const at::Tensor& gradient, const Tensors& saved)>;

/// Records that `output` was computed from `inputs`. Inputs and saved tensors may be undefined.
/// `captured` lists all that `backward` captures. Compiled autograd reuses a graph when that is the
/// same, and refuses the node without it.
void attach_gradient(const char* node_name, const at::Tensor& output, const Tensors& inputs,
                     const Tensors& saved, Backward backward,
                     std::optional<std::vector<c10::IValue>> captured = std::nullopt);

/// The `captured` of a function that captures nothing.
inline const std::vector<c10::IValue> kNothingCaptured;

}  // namespace foothill::npu
