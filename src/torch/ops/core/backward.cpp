#include "torch/ops/core/backward.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <optional>

#include "torch/device/runtime/ivalues.h"
#include "torch/ops/core/autograd.h"
#include "torch/ops/core/backward_node.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu {
namespace backward_call {
namespace {

class Prepared final : public BackwardCall {
 public:
  explicit Prepared(const char* name) : op(find_operator(name)) {
    for (const c10::Argument& argument : op.schema().arguments()) {
      arguments.push_back(argument.default_value().value_or(c10::IValue()));
    }
  }

  int position(const char* argument) const {
    const std::optional<int> found = op.schema().argumentIndexWithName(argument);
    TORCH_INTERNAL_ASSERT(found, op.schema().name(), " has no argument ", argument);
    return *found;
  }
  void set(Name argument, c10::IValue value) override {
    arguments[position(argument.text)] = std::move(value);
  }
  void refuse(std::string why) override { reason = std::move(why); }

  c10::OperatorHandle op;
  Stack arguments;
  std::string reason;
};

/// 0 for "grad" and 1 for "grad1", if `prefix` is "grad".
std::optional<int> numbered(std::string_view word, std::string_view prefix) {
  if (!word.starts_with(prefix)) return std::nullopt;
  word.remove_prefix(prefix.size());
  if (word.empty()) return 0;
  return word.size() == 1 && std::isdigit(word[0]) != 0 ? std::optional(word[0] - '0')
                                                        : std::nullopt;
}

Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : Tensor();
}

}  // namespace
}  // namespace backward_call

BackwardRecorder::BackwardRecorder(const Signature& forward, const Backward& backward)
    : forward_(forward),
      backward_(backward),
      inputs_(forward.positions(backward.inputs)),
      non_differentiable_(forward.positions(backward.non_differentiable)) {
  for (const std::string& binding : split_names(backward.bind)) {
    const std::size_t sign = binding.find('=');
    bindings_.emplace_back(binding.substr(0, sign), binding.substr(sign + 1));
  }
}

void BackwardRecorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                  Stack& stack) const {
  using namespace backward_call;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const Stack arguments = torch::jit::last(stack, declared.size()).vec();
  const Call call(forward_, arguments);
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (std::ranges::count(inputs_, i) + std::ranges::count(non_differentiable_, i) > 0) continue;
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      check_no_gradient(call, declared[i].name().c_str(), tensor);
    });
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
  Tensors inputs;
  for (const int position : inputs_) inputs.push_back(tensor_in(arguments[position]));
  if (std::ranges::none_of(inputs, &Tensor::requires_grad)) return;

  const auto returned = torch::jit::last(stack, op.schema().returns().size());
  const Results results(returned.begin(), returned.end());
  Prepared prepared(backward_.op);
  for (const c10::Argument& argument : prepared.op.schema().arguments()) {
    const Name name = argument.name().c_str();
    if (const int found = forward_.find(name); found >= 0) prepared.set(name, arguments[found]);
  }
  Tensor output;
  int gradient_position = 0;
  for (const auto& [name, origin] : bindings_) {
    if (const auto of = numbered(origin, "grad")) {
      output = results[*of].toTensor();
      gradient_position = prepared.position(name.c_str());
      prepared.set(name.c_str(), {});
    } else if (const auto result = numbered(origin, "result")) {
      prepared.set(name.c_str(), results[*result]);
    } else {
      prepared.set(name.c_str(), arguments[forward_.positions(origin).front()]);
    }
  }
  // A cast may return its input, which has its history already.
  if (std::ranges::any_of(inputs, [&](const Tensor& x) { return x.is_same(output); })) return;
  if (backward_.setup != nullptr) backward_.setup(call, results, prepared);
  if (!prepared.reason.empty()) {
    return refuse_gradient(c10::str(call.op(), ": ", prepared.reason), {output}, inputs);
  }

  // Autograd keeps the tensors, and the function the rest.
  Tensors saved;
  for (c10::IValue& value : prepared.arguments) {
    if (saved.emplace_back(tensor_in(value)).defined()) value = c10::IValue();
  }
  std::vector<bool> is_input;
  for (const Tensor& input : inputs) is_input.push_back(input.defined());
  const auto gradients = [op = prepared.op, others = prepared.arguments, gradient_position,
                          is_input](const Tensors& of_outputs, const Tensors& tensors) {
    Stack stack = others;
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (tensors[i].defined()) stack[i] = tensors[i];
    }
    stack[gradient_position] = of_outputs.front();
    op.callBoxed(stack);
    Tensors of_inputs(is_input.size());
    for (std::size_t i = 0; i < std::min(stack.size(), is_input.size()); ++i) {
      if (is_input[i]) of_inputs[i] = tensor_in(stack[i]);
    }
    return of_inputs;
  };
  Stack captured = prepared.arguments;
  for (const Tensor& input : inputs) captured.emplace_back(input.defined());
  attach_backward(call.op(), {output}, inputs, saved, {gradients, captured, backward_.twice});
}

}  // namespace foothill::npu
