#include "torch/ops/core/recomputed_gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "torch/device/hazards/hazards.h"
#include "torch/ops/core/backward_node.h"

namespace foothill::npu {
namespace recomputed_gradient {
namespace {

/// Lets autograd work inside a kernel, on this thread.
class AutogradInKernel {
 public:
  AutogradInKernel() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }

 private:
  // It turns autograd on, and at its end puts back all that this class changes.
  c10::InferenceMode inference_{false};
  c10::impl::ForceDispatchKeyGuard views_{
      c10::impl::tls_local_dispatch_key_set().included_,
      c10::impl::tls_local_dispatch_key_set().excluded_.remove(c10::DispatchKey::ADInplaceOrView)};
};

/// Undefined for an input on which no result with a gradient depends.
Tensors differentiate(const Stack& results, const std::vector<std::int64_t>& positions,
                      const Tensors& gradients, const Tensors& inputs) {
  Tensors outputs;
  Tensors of_outputs;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const Tensor& output = results.at(positions[i]).toTensor();
    if (!output.requires_grad()) continue;
    outputs.push_back(output);
    of_outputs.push_back(gradients.at(i));
  }
  if (outputs.empty()) return Tensors(inputs.size());
  return torch::autograd::grad(outputs, inputs, of_outputs, /*retain_graph=*/false,
                               /*create_graph=*/false, /*allow_unused=*/true);
}

}  // namespace
}  // namespace recomputed_gradient

c10::FunctionSchema recomputing_schema(const c10::FunctionSchema& forward) {
  std::vector<c10::Argument> arguments{
      c10::Argument("result_positions", c10::ListType::ofInts()),
      c10::Argument("result_gradients", c10::ListType::ofTensors()),
      c10::Argument("wanted", c10::ListType::ofBools())};
  arguments.insert(arguments.end(), forward.arguments().begin(), forward.arguments().end());
  return {"foothill::" + bare_name(forward) + "_vjp",
          forward.overload_name(),
          std::move(arguments),
          {c10::Argument("", c10::ListType::ofTensors())}};
}

void recompute_gradients(const Definition& forward, const c10::FunctionSchema& schema,
                         Stack& stack) {
  using namespace recomputed_gradient;
  const Stack given = torch::jit::pop(stack, schema.arguments().size());
  const c10::List<bool> wanted = given[2].toBoolList();
  const AutogradInKernel autograd;
  Tensors inputs;
  Stack results(given.begin() + 3, given.end());
  std::size_t next = 0;
  for (c10::IValue& argument : results) {
    argument = map_tensors(argument, [&](Tensor x) {
      if (!x.is_meta()) x = x.is_inference() ? x.clone() : x.detach();
      if (wanted.get(next++)) inputs.push_back(x.is_meta() ? x : x.requires_grad_());
      return x;
    });
  }
  Tensors gradients(inputs.size());
  const bool has_values = !inputs.empty() && !inputs.front().is_meta();
  if (has_values) {
    const CompositeScope scope(forward.signature.op());
    forward.run(results);
    gradients = differentiate(results, given[0].toIntVector(), given[1].toTensorVector(), inputs);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    // Autograd may give one tensor twice, or a view, and a result must be neither.
    const Tensor own = inputs[i].new_empty_symint(inputs[i].sym_sizes());
    if (has_values) gradients[i].defined() ? own.copy_(gradients[i]) : own.zero_();
    gradients[i] = own;
  }
  stack.emplace_back(std::move(gradients));
}

void call_with_recomputed_gradient(const char* op, const c10::OperatorHandle& forward,
                                   const c10::OperatorHandle& backward,
                                   const std::vector<int>& statistics, torch::jit::Stack& stack) {
  Tensors inputs;
  c10::List<bool> wanted;
  Stack saved{c10::IValue(), c10::IValue(), wanted};
  for (const c10::IValue& argument : torch::jit::last(stack, forward.schema().arguments().size())) {
    saved.push_back(map_tensors(argument, [&](const Tensor& tensor) {
      wanted.push_back(tensor.requires_grad());
      if (tensor.requires_grad()) inputs.push_back(tensor);
      // A copy, since the program may overwrite an input that the parts would not have saved.
      return tensor.detach().clone();
    }));
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    forward.callBoxed(stack);
  }
  Tensors outputs;
  for (const c10::IValue& result : torch::jit::last(stack, forward.schema().returns().size())) {
    const bool is_statistic = std::ranges::count(statistics, std::ssize(outputs)) > 0;
    outputs.push_back(result.isTensor() && !is_statistic ? result.toTensor() : Tensor());
  }
  const auto gradients = [backward](const Tensors& of_outputs, Stack call) {
    std::vector<std::int64_t> positions;
    Tensors given;
    for (std::int64_t i = 0; i < std::ssize(of_outputs); ++i) {
      if (!of_outputs[i].defined()) continue;
      positions.push_back(i);
      given.push_back(of_outputs[i]);
    }
    call[0] = positions;
    call[1] = given;
    backward.callBoxed(call);
    return call.back().toTensorVector();
  };
  attach_backward(op, outputs, inputs, std::move(saved), gradients);
}

}  // namespace foothill::npu
