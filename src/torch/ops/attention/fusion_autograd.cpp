// Autograd for npu_fusion_attention and its _v3 form. The backward operator takes the forward
// one's arguments and results, matched by name.

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <optional>
#include <string>

#include "torch/ops/attention/arguments.h"

namespace foothill::npu::attention {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<at::Tensor>;

/// What the backward operator calls the results of the forward one.
constexpr std::array kResultNames{"attention_in", "softmax_max", "softmax_sum", "softmax_in",
                                  "seed",         "offset",      "numels"};

c10::OperatorHandle backward_operator(bool v3) {
  return c10::Dispatcher::singleton().findSchemaOrThrow("foothill::_fusion_attention_backward",
                                                        v3 ? "v3" : "");
}

struct FusionAttention : torch::autograd::Function<FusionAttention> {
  static constexpr bool is_traceable = true;

  /// The tensors are on `stack` too. Leaves all results there, and returns the differentiable one.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*query*/,
                            const at::Tensor& /*key*/, const at::Tensor& /*value*/,
                            const MaybeTensor& /*pse*/, const MaybeTensor& /*sink*/,
                            const c10::OperatorHandle* op, torch::jit::Stack* stack) {
    const torch::jit::Stack inputs = *stack;
    const Arguments arguments(*op, inputs);
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      op->callBoxed(stack);
    }
    const auto results = torch::jit::last(*stack, op->schema().returns().size());
    const auto value_of = [&](const std::string& name) -> c10::IValue {
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (name == kResultNames.at(i)) return results[i];
      }
      return arguments[name == "scale_value" ? "scale" : name.c_str()].value;
    };

    // One saved variable for each argument, undefined where the argument is no tensor.
    const bool v3 = results.back().isTensor();
    variable_list saved;
    for (const c10::Argument& argument : backward_operator(v3).schema().arguments()) {
      c10::IValue value = value_of(argument.name());
      saved.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
      if (!value.isTensor()) context->saved_data[argument.name()] = std::move(value);
    }
    context->saved_data["v3"] = v3;
    context->save_for_backward(saved);
    context->set_materialize_grads(false);
    return results[0].toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list of_inputs(7);
    if (!gradients[0].defined()) return of_inputs;
    const c10::OperatorHandle op = backward_operator(context->saved_data["v3"].toBool());
    const variable_list saved = context->get_saved_variables();
    const bool has_pse = context->saved_data.count("pse") == 0;
    const bool has_sink = context->saved_data.count("sink") == 0;
    torch::jit::Stack stack;
    for (const c10::Argument& argument : op.schema().arguments()) {
      const at::Tensor& tensor = saved[stack.size()];
      if (argument.name() == "dy") {
        stack.emplace_back(gradients[0]);
      } else if (argument.name() == "skip_pse") {
        stack.emplace_back(!has_pse || !context->needs_input_grad(3));
      } else {
        stack.push_back(tensor.defined() ? tensor : context->saved_data[argument.name()]);
      }
    }
    op.callBoxed(stack);
    for (std::size_t i = 0; i < (has_sink ? 5 : 4); ++i) {
      if (stack[i].isTensor()) of_inputs[i] = stack[i].toTensor();
    }
    return of_inputs;
  }
};

void forward_with_gradient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments(op, *stack);
  std::array<MaybeTensor, 5> inputs;
  bool records = false;
  auto input = inputs.begin();
  for (const char* name : {"query", "key", "value", "pse", "sink"}) {
    if (const Argument argument = arguments[name]) {
      *input = argument.tensor();
      TORCH_CHECK_NOT_IMPLEMENTED(!(*input)->_fw_grad(0).defined(), arguments.op(),
                                  ": forward-mode derivatives are not implemented");
      records |= (*input)->requires_grad() && at::GradMode::is_enabled();
    }
    ++input;
  }
  const auto& [query, key, value, pse, sink] = inputs;
  if (!records || !query || !key || !value) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return op.callBoxed(stack);
  }
  // A trace would keep its made-up seed as a constant, and the backward pass would use that.
  const bool is_fake =
      !query->is_meta() && query->has_storage() && query->storage().device().is_meta();
  const bool draws_integers =
      arguments["seed"] && !arguments["dropout_mask"] && arguments["keep_prob"].real() < 1;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_fake || !draws_integers, arguments.op(),
      ": a keep_prob below 1 cannot be traced. Use npu_fusion_attention_v3");

  at::Tensor out = FusionAttention::apply(*query, *key, *value, pse, sink, &op, stack);
  *(stack->end() - std::ssize(op.schema().returns())) = std::move(out);
}

}  // namespace

TORCH_LIBRARY_IMPL(npu, Autograd, m) {
  for (const char* name : {"npu_fusion_attention", "npu_fusion_attention_v3"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&forward_with_gradient>());
  }
}

// A second derivative raises, where the default would warn and give none.
TORCH_LIBRARY_IMPL(foothill, Autograd, m) {
  for (const char* name : {"_fusion_attention_backward", "_fusion_attention_backward.v3"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace foothill::npu::attention
