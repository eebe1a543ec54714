#include "torch/ops/core/no_derivative.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>

#include "torch/ops/core/autograd.h"
#include "torch/torch_version.h"

namespace foothill::npu {
namespace no_derivative {
namespace {

using c10::DispatchKey;

/// Stands for the missing derivative in a compiled backward pass, and gives a zero. That pass
/// feeds zeros to the outputs that the loss does not use, and those lose nothing.
Results zero_or_refuse(const Call& call) {
  const std::string_view message = call.text("message");
  for (const Tensor& gradient : call["gradients"].toTensorVector()) {
    TORCH_CHECK_NOT_IMPLEMENTED(!call.has_values() || !gradient.to(at::kBool).any().item<bool>(),
                                message);
  }
  return {call.zeros({}, at::kFloat)};
}

/// Raises. But a compiler traces the backward pass whether or not it will ever run, so there it
/// gives the zero of a call that will raise.
Tensor refuse(const Tensors& gradients, const std::string& message) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_tracing_graph(), message);
  return invoke("foothill::_no_derivative", {gradients, message})[0].toTensor();
}

/// For a tensor that must keep its history.
void refuse_by_hook(const Tensor& tensor, const std::string& message) {
  tensor.register_hook([message](const Tensor& gradient) {
    return gradient.defined() ? gradient.add(refuse({gradient}, message)) : gradient;
  });
}

class Refusal : public torch::autograd::Node {
 public:
  explicit Refusal(std::string message) : message_(std::move(message)) {}

  std::string name() const override { return "NotImplemented"; }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*key*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, message_);
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    std::erase_if(gradients, [](const Tensor& gradient) { return !gradient.defined(); });
    Tensors of_inputs(num_outputs());
    if (gradients.empty()) return of_inputs;
    const Tensor zero = refuse(gradients, message_);
    for (std::size_t i = 0; i < of_inputs.size(); ++i) {
      if (!task_should_compute_output(i)) continue;
      const auto& input = next_edge(i).function->input_metadata(next_edge(i).input_nr);
      of_inputs[i] = zero.to(input.options()).expand_symint(input.shape_as_dim_vector());
    }
    return of_inputs;
  }

  std::string message_;
};

/// The tensor whose history must change when `tensor` is overwritten. Its views then follow.
Tensor base_of(const Tensor& tensor) { return tensor.is_view() ? Tensor(tensor._base()) : tensor; }

/// Autograd refuses a view from `split`, `unbind` or a `no_grad` block once the version of its base
/// has changed. This makes `tensor` an ordinary view, and says whether it was such a one.
bool make_ordinary_view(const Tensor& tensor) {
  using torch::autograd::CreationMeta;
  auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  const bool was_special = view->get_creation_meta() != CreationMeta::DEFAULT;
  view->set_creation_meta(CreationMeta::DEFAULT);
  return was_special;
}

/// Readies autograd for a write without a derivative. Gives the version that `tensor` is to have.
std::int64_t prepare_write(const Tensor& tensor, const std::string& message) {
  if (!tensor.is_view() || !make_ordinary_view(tensor) || !base_of(tensor).requires_grad()) {
    return tensor._version() + 1;
  }
  // A key may be rotated in place, and the value that was split from it still be read. So the
  // version stays, and the old history, to which the other views lead, refuses too.
  refuse_by_hook(base_of(tensor), message);
  return tensor._version();
}

void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
  }
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
}

const Operators kOperators{
    {.schema = "foothill::_no_derivative(Tensor[] gradients, str message) -> Tensor",
     .run = zero_or_refuse},
};

}  // namespace
}  // namespace no_derivative

void refuse_gradient(const std::string& message, const Tensors& outputs, const Tensors& inputs,
                     const torch::autograd::Node* node) {
  torch::autograd::edge_list edges = torch::autograd::collect_next_edges(inputs);
  if (node != nullptr) std::ranges::copy(node->next_edges(), std::back_inserter(edges));
  // A node for each, since autograd wants a view to be its node's first output.
  const auto refusal_for = [&](const Tensor& tensor) {
    const auto refusal = make_autograd_node<no_derivative::Refusal>(message);
    refusal->set_next_edges(torch::autograd::edge_list(edges));
    return torch::autograd::Edge(refusal, refusal->add_input_metadata(tensor));
  };
  for (const Tensor& output : outputs) {
    if (!output.defined() || output.is_inference()) continue;
    const Tensor base = no_derivative::base_of(output);
    if (!torch::autograd::isDifferentiableType(base.scalar_type())) continue;
    if (base.requires_grad() && base.is_leaf()) {
      no_derivative::refuse_by_hook(base, message);  // A parameter must stay a leaf.
    } else {
      torch::autograd::impl::rebase_history(base, refusal_for(base));
    }
    if (output.is_view() && output.is_floating_point()) {
      torch::autograd::impl::set_gradient_edge(output, refusal_for(output));
    }
  }
}

void run_without_derivative(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  using namespace no_derivative;
  const c10::FunctionSchema& schema = op.schema();
  const char* name = schema.name().c_str() + schema.name().rfind(':') + 1;
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  Tensors inputs;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (!wants_gradient(name, tensor)) return;
      // An optimiser's step gives a parameter a new value, and no history.
      if (schema.arguments()[i].name() == "out" && base_of(tensor).is_leaf()) return;
      inputs.push_back(tensor);
    });
  }
  if (inputs.empty()) return run_kernel(op, keys, stack);

  const std::string message =
      c10::str(name, " has no derivative, so what it returns or overwrites has no gradient. ",
               "Detach its inputs, or call it under no_grad");
  Tensors outputs;
  std::vector<std::int64_t> versions;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (tensor.is_inference()) return;
      if (tensor.is_view()) {
        std::erase_if(inputs, [&](const Tensor& input) { return input.is_same(tensor); });
        inputs.push_back(base_of(tensor));
      }
      outputs.push_back(tensor);
      versions.push_back(prepare_write(tensor, message));
    });
  }
  {
    // So that no result is a view, to autograd, of a temporary.
    const at::AutoDispatchBelowADInplaceOrView below;
    run_kernel(op, keys, stack);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    c10::VariableVersion(outputs[i].unsafeGetTensorImpl()->version_counter())
        .set_version(versions[i]);
  }
  for (const c10::IValue& result : torch::jit::last(stack, schema.returns().size())) {
    for_each_tensor(result, [&](const Tensor& tensor) { outputs.push_back(tensor); });
  }
  refuse_gradient(message, outputs, inputs);
}

}  // namespace foothill::npu
