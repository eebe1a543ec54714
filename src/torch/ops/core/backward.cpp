#include "torch/ops/core/backward.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "torch/ops/core/autograd.h"
#include "torch/ops/core/backward_node.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu {
namespace backward_call {
namespace {

int position_in(const c10::OperatorHandle& op, std::string_view argument) {
  const std::optional<int> found = op.schema().argumentIndexWithName(argument);
  TORCH_INTERNAL_ASSERT(found, op.schema().name(), " has no argument ", argument);
  return *found;
}

struct Prepared final : BackwardCall {
  Prepared(const c10::OperatorHandle& backward, Stack defaults)
      : op(backward), arguments(std::move(defaults)) {}

  void set(Name argument, c10::IValue value) override {
    arguments[position_in(op, argument.text)] = std::move(value);
  }
  void refuse(std::string why) override { reason = std::move(why); }

  const c10::OperatorHandle& op;
  Stack arguments;
  std::string reason;
};

/// 0 for "grad" and 1 for "grad1", if `prefix` is "grad".
std::optional<int> numbered(const std::string& word, const std::string& prefix) {
  if (word == prefix) return 0;
  const bool ends_in_digit = word.back() >= '0' && word.back() <= '9';
  return ends_in_digit && word == prefix + word.back() ? std::optional(word.back() - '0')
                                                       : std::nullopt;
}

Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : Tensor();
}

}  // namespace
}  // namespace backward_call

/// A Backward, with positions in place of its names.
class BackwardRecorder::Plan {
 public:
  Plan(const Signature& signature, const Backward& declared)
      : forward(signature),
        backward(declared),
        inputs(forward.positions(backward.inputs)),
        allowed(forward.positions(backward.non_differentiable)) {
    allowed.insert(allowed.end(), inputs.begin(), inputs.end());
  }

  /// At the first use, since the backward operator may be defined after the forward one.
  const Plan& resolved() {
    std::call_once(once_, [this] { resolve(); });
    return *this;
  }

  const Signature& forward;
  const Backward& backward;
  std::vector<int> inputs;
  std::vector<int> allowed;  ///< The arguments that may require a gradient.
  std::optional<c10::OperatorHandle> op;
  Stack defaults;
  /// Each is a position among the backward operator's arguments, and that of its source.
  std::vector<std::pair<int, int>> from_arguments, from_results, from_gradients;

 private:
  void resolve() {
    using namespace backward_call;
    op = find_operator(backward.op);
    for (const c10::Argument& argument : op->schema().arguments()) {
      const int shared = forward.find(argument.name().c_str());
      if (shared >= 0) from_arguments.emplace_back(defaults.size(), shared);
      defaults.push_back(argument.default_value().value_or(c10::IValue()));
    }
    for (const std::string& binding : split_names(backward.bind)) {
      const int to = position_in(*op, binding.substr(0, binding.find('=')));
      const std::string source = binding.substr(binding.find('=') + 1);
      std::erase_if(from_arguments, [&](const auto& shared) { return shared.first == to; });
      if (const auto of = numbered(source, "grad")) {
        from_gradients.emplace_back(to, *of);
      } else if (const auto result = numbered(source, "result")) {
        from_results.emplace_back(to, *result);
      } else {
        from_arguments.emplace_back(to, forward.positions(source).front());
      }
    }
  }

  std::once_flag once_;
};

BackwardRecorder::BackwardRecorder(const Signature& forward, const Backward& backward)
    : plan_(std::make_shared<Plan>(forward, backward)) {}

void BackwardRecorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                  Stack& stack) const {
  using namespace backward_call;
  const Plan& plan = plan_->resolved();
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const Results arguments(stack.end() - std::ssize(declared), stack.end());
  const Call call(plan.forward, arguments);
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (std::ranges::count(plan.allowed, i) > 0) continue;
    for_each_tensor(arguments[i], [&](const Tensor& x) {
      check_no_gradient(call, declared[i].name().c_str(), x);
    });
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
  const Results results(stack.end() - std::ssize(op.schema().returns()), stack.end());
  Tensors outputs;
  for (const auto& [to, from] : plan.from_gradients) outputs.push_back(results[from].toTensor());
  c10::SmallVector<Tensor, 5> inputs;
  for (const int position : plan.inputs) {
    inputs.push_back(tensor_in(arguments[position]));
    // A cast may return its input, which has its history already.
    if (inputs.back().is_same(outputs[0])) return;
  }
  if (std::ranges::none_of(inputs, &Tensor::requires_grad)) return;

  Prepared prepared(*plan.op, plan.defaults);
  for (const auto& [to, from] : plan.from_arguments) prepared.arguments[to] = arguments[from];
  for (const auto& [to, from] : plan.from_results) prepared.arguments[to] = results[from];
  if (plan.backward.setup != nullptr) plan.backward.setup(call, results, prepared);
  if (!prepared.reason.empty()) {
    return refuse_gradient(c10::str(call.op(), ": ", prepared.reason), outputs,
                           {inputs.begin(), inputs.end()});
  }
  const auto gradients = [&plan](const Tensors& of_outputs, Stack saved) {
    for (std::size_t i = 0; i < of_outputs.size(); ++i) {
      if (of_outputs[i].defined()) saved[plan.from_gradients[i].first] = of_outputs[i];
    }
    plan.op->callBoxed(saved);
    saved.resize(plan.inputs.size());
    Tensors of_inputs;
    std::ranges::transform(saved, std::back_inserter(of_inputs), tensor_in);
    return of_inputs;
  };
  attach_backward(call.op(), outputs, inputs, std::move(prepared.arguments), gradients,
                  plan.backward.twice);
}

}  // namespace foothill::npu
