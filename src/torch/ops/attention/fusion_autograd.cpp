// Autograd for npu_fusion_attention and its _v3 form. The backward operator takes the forward
// one's arguments and results, matched by name.

#include <array>
#include <string>

#include "torch/device/hazards/hazards.h"
#include "torch/ops/attention/arguments.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu::attention::fusion_autograd {
namespace {

constexpr std::array kInputNames{"query", "key", "value", "pse", "sink"};

/// What the backward operator calls the results of the forward one.
constexpr std::array kResultNames{"attention_in", "softmax_max", "softmax_sum", "softmax_in",
                                  "seed",         "offset",      "numels"};

c10::OperatorHandle backward_operator(bool v3) {
  return c10::Dispatcher::singleton().findSchemaOrThrow("foothill::_fusion_attention_backward",
                                                        v3 ? "v3" : "");
}

/// `results` are those of the forward operator, the first of which is differentiable.
void attach_backward(const Arguments& arguments, const Tensors& inputs,
                     c10::ArrayRef<c10::IValue> results) {
  const auto value_of = [&](const std::string& name) -> c10::IValue {
    // The gradient of pse needs memory for every score.
    if (name == "skip_pse") return !wants_gradient(arguments.op(), arguments["pse"].tensor());
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (name == kResultNames.at(i)) return results[i];
    }
    return arguments[name == "scale_value" ? "scale" : name.c_str()].value;
  };

  // Each argument is in one of these two, and is undefined or None in the other.
  Tensors tensors;
  torch::jit::Stack others;
  const c10::OperatorHandle op = backward_operator(/*v3=*/results.back().isTensor());
  for (const c10::Argument& argument : op.schema().arguments()) {
    const c10::IValue value = value_of(argument.name());
    tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    others.push_back(value.isTensor() ? c10::IValue() : value);
  }
  const auto gradients = [op, others](const at::Tensor& dy, const Tensors& saved) {
    torch::jit::Stack stack = others;
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (op.schema().arguments()[i].name() == "dy") stack[i] = dy;
      if (saved[i].defined()) stack[i] = saved[i];
    }
    op.callBoxed(stack);
    Tensors of_inputs(kInputNames.size());
    for (std::size_t i = 0; i < of_inputs.size(); ++i) {
      const int input = op.schema().argumentIndexWithName(kInputNames.at(i)).value_or(0);
      if (saved[input].defined() && stack[i].isTensor()) of_inputs[i] = stack[i].toTensor();
    }
    return of_inputs;
  };
  attach_gradient(arguments.op(), results[0].toTensor(), inputs, tensors, gradients, others);
  // Upstream lets the statistics require a gradient, and then does not read it.
  const char* called =
      CompositeScope::current() != nullptr ? CompositeScope::current() : arguments.op();
  refuse_gradient(c10::str(called, " has no derivative through softmax_max or softmax_sum"),
                  {results[1].toTensor(), results[2].toTensor()}, inputs);
}

void forward_with_gradient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.callBoxed(stack);
  };
  const torch::jit::Stack given = *stack;
  const Arguments arguments(op, given);
  Tensors inputs;
  bool records = false;
  for (const char* name : kInputNames) {
    inputs.push_back(arguments[name].tensor());
    records |= wants_gradient(arguments.op(), inputs.back());
  }
  check_no_gradient(arguments.op(), "atten_mask", arguments["atten_mask"].tensor());
  const at::Tensor& query = inputs[0];
  if (!records || !query.defined()) return run();
  // A trace would keep its made-up seed as a constant, and the backward pass would use that.
  const bool is_fake =
      !query.is_meta() && query.has_storage() && query.storage().device().is_meta();
  const bool draws_integers =
      arguments["seed"] && !arguments["dropout_mask"] && arguments["keep_prob"].real() < 1;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_fake || !draws_integers, arguments.op(),
      ": a keep_prob below 1 cannot be traced. Use npu_fusion_attention_v3");

  run();
  attach_backward(arguments, inputs, torch::jit::last(*stack, op.schema().returns().size()));
}

}  // namespace

TORCH_LIBRARY_IMPL(npu, Autograd, m) {
  for (const char* name : {"npu_fusion_attention", "npu_fusion_attention_v3"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&forward_with_gradient>());
  }
}

}  // namespace foothill::npu::attention::fusion_autograd
