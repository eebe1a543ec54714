// Autograd for the sparse attention operators. A backward operator takes the arguments and results
// of the forward one, matched by name.

#include <torch/library.h>

#include <algorithm>
#include <map>

#include "torch/ops/core/gradient.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu::sparse_autograd {
namespace {

using torch::jit::Stack;

struct Derivative {
  const char* forward;
  const char* backward;
  /// The arguments whose gradients the backward operator returns.
  std::vector<const char*> inputs;
  /// What it calls the gradient of the differentiable result, and then each result.
  const char* gradient;
  std::vector<const char*> results;
  /// Its names for arguments, each with the forward operator's.
  std::map<std::string, const char*> renamed = {};
  std::size_t differentiable = 0;
};

const std::vector<Derivative> kDerivatives{
    {"npu::npu_block_sparse_attention",
     "npu::npu_block_sparse_attention_backward",
     {"query", "key", "value"},
     "d_out",
     {"attention_out", "softmax_lse"}},
    {"npu::npu_nsa_select_attention",
     "npu::npu_nsa_select_attention_grad",
     {"query", "key", "value"},
     "grad",
     {"attention_out", "softmax_max", "softmax_sum"}},
    {"npu::npu_sparse_flash_attention",
     "npu::npu_sparse_flash_attention_grad",
     {"query", "key", "value", "query_rope", "key_rope"},
     "d_out",
     {"out", "softmax_max", "softmax_sum"},
     {{"actual_seq_qlen", "actual_seq_lengths_query"},
      {"actual_seq_kvlen", "actual_seq_lengths_kv"},
      {"layout", "layout_query"}}},
    {"npu::npu_lightning_indexer",
     "npu::npu_lightning_indexer_grad",
     {"query", "key", "weights"},
     "dy",
     {"sparse_indices", ""},
     {{"layout", "layout_query"}},
     1},
};

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

void with_gradient(const c10::OperatorHandle& op, Stack* stack) {
  const Derivative& derivative =
      *std::ranges::find(kDerivatives, op.schema().name(), &Derivative::forward);
  const char* const bare_name = derivative.forward + std::string_view("npu::").size();
  std::map<std::string, c10::IValue> known;
  const c10::IValue* argument = torch::jit::last(*stack, op.schema().arguments().size()).data();
  for (const c10::Argument& declared : op.schema().arguments())
    known[declared.name()] = *argument++;
  Tensors inputs;
  bool wanted = false;
  for (const char* name : derivative.inputs) {
    inputs.push_back(tensor_in(known[name]));
    wanted |= wants_gradient(bare_name, inputs.back());
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.callBoxed(stack);
  }
  if (!wanted) return;

  const auto results = torch::jit::last(*stack, derivative.results.size());
  const at::Tensor& output = results[derivative.differentiable].toTensor();
  if (tensor_in(known["block_table"]).defined()) {
    return refuse_gradient(c10::str(bare_name, ": there is no gradient with a block_table"),
                           {output}, inputs);
  }
  for (std::size_t i = 0; i < results.size(); ++i)
    known[derivative.results[i]] = results[i].toTensor().detach();
  for (const auto& [name, original] : derivative.renamed) known[name] = known[original];
  const auto backward = c10::Dispatcher::singleton().findSchemaOrThrow(derivative.backward, "");
  // Each argument is in one of the two, and autograd keeps the tensors.
  Tensors tensors;
  Stack others;
  for (const c10::Argument& declared : backward.schema().arguments()) {
    tensors.push_back(tensor_in(known[declared.name()]));
    others.push_back(tensors.back().defined() ? c10::IValue() : known[declared.name()]);
  }
  attach_gradient(
      bare_name, output, inputs, tensors,
      [&derivative, backward, others](const at::Tensor& gradient, const Tensors& saved) {
        Stack arguments = others;
        for (std::size_t i = 0; i < saved.size(); ++i) {
          if (saved[i].defined()) arguments[i] = saved[i];
        }
        arguments[backward.schema().argumentIndexWithName(derivative.gradient).value_or(0)] =
            gradient;
        backward.callBoxed(arguments);
        Tensors gradients;
        for (std::size_t i = 0; i < arguments.size(); ++i) {
          const auto input = backward.schema().argumentIndexWithName(derivative.inputs[i]);
          gradients.push_back(input && saved[*input].defined() ? tensor_in(arguments[i])
                                                               : at::Tensor());
        }
        return gradients;
      });
}

}  // namespace

TORCH_LIBRARY_IMPL(npu, Autograd, m) {
  for (const Derivative& derivative : kDerivatives) {
    m.impl(derivative.forward, torch::CppFunction::makeFromBoxedFunction<&with_gradient>());
  }
}

}  // namespace foothill::npu::sparse_autograd
