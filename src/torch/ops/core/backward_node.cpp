#include "torch/ops/core/backward_node.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>

#include <algorithm>
#include <cctype>
#include <mutex>
#include <string>

#include "torch/device/hazards/hazards.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu {
namespace gradient {
namespace {

namespace compiled = torch::dynamo::autograd;
using Captured = std::optional<std::vector<c10::IValue>>;

bool any_defined(const Tensors& tensors) {
  return std::ranges::any_of(tensors, &at::Tensor::defined);
}

class GradientNode : public torch::autograd::Node {
 public:
  GradientNode(const char* op, JointBackward backward, Captured captured,
               Differentiable differentiable)
      : op_(op),
        called_(CompositeScope::current() != nullptr ? CompositeScope::current() : op),
        backward_(std::move(backward)),
        captured_(std::move(captured)),
        differentiable_(differentiable) {}

  /// Call it once the outputs have this node as their history.
  void save(const Tensors& tensors, const Tensors& outputs) {
    saved_.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      const auto is_it = [&](const at::Tensor& output) { return output.is_same(tensor); };
      saved_.emplace_back(tensor, std::ranges::any_of(outputs, is_it));
    }
  }

  /// As upstream's: NpuRmsNormBackward0 for npu_rms_norm.
  std::string name() const override {
    std::string name;
    bool starts_word = true;
    for (const char letter : std::string_view(op_)) {
      if (letter != '_') name += starts_word ? static_cast<char>(std::toupper(letter)) : letter;
      starts_word = letter == '_';
    }
    return name + "Backward0";
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(captured_, op_, ": compiled autograd is not implemented");
    key.collect(c10::str(op_, " ", c10::Join(" ", *captured_)));
    key.collect(saved_, /*is_output=*/true);
  }

  Tensors apply_with_saved(const Tensors& gradients, compiled::SwapSavedVariables& swap) override {
    using Packer = compiled::IValuePacker<Tensors>;
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    const auto run = [backward = backward_, count = num_outputs()](
                         const Tensors& given, const std::vector<c10::IValue>& saved) {
      return any_defined(given) ? backward(given, Packer::unpack(saved[0])) : Tensors(count);
    };
    swap.before(saved_);
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound = compiler->bind_function(
        swap.get_py_compiler(), name(), run, {Packer::packed_type()}, /*is_custom_function=*/true);
    Tensors results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", bound, gradients, {Packer::pack(unpacked())},
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(saved_);
    return results;
  }

 private:
  Tensors unpacked() {
    Tensors tensors;
    tensors.reserve(saved_.size());
    for (const torch::autograd::SavedVariable& variable : saved_) {
      tensors.push_back(variable.unpack(getptr()));
    }
    return tensors;
  }

  Tensors apply(Tensors&& gradients) override {
    if (!any_defined(gradients)) return Tensors(num_outputs());
    const std::scoped_lock lock(mutex_);
    Tensors results = backward_(gradients, unpacked());
    if (differentiable_ == Differentiable::kAgain || !at::GradMode::is_enabled()) return results;
    for (at::Tensor& result : results) {
      // Not detach(), which would also hide it from the outer transforms of torch.func.
      if (result.defined()) result = result.clone();
    }
    // Through saved statistics, the results may depend on any input.
    refuse_gradient(c10::str("The second derivative for ", called_, " is not implemented"), results,
                    gradients, this);
    return results;
  }

  const char* op_;
  const char* called_;  ///< The operator that the program called, of which `op_` may be a part.
  JointBackward backward_;
  Captured captured_;
  Differentiable differentiable_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

/// An operator, so that a compiled backward pass reports too.
at::Tensor report_and_copy(const at::Tensor& gradient, std::string_view op, std::string_view reason,
                           std::string_view remedy) {
  if (!gradient.is_meta()) report({"argument", op, std::string(reason), remedy});
  return gradient.clone();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foothill, m) {
  m.def("_report_hazard(Tensor gradient, str op, str reason, str remedy) -> Tensor",
        torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(report_and_copy)));
}

}  // namespace gradient

bool wants_gradient(const char* op, const at::Tensor& input) {
  if (!input.defined()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(/*level=*/0).defined(), op,
                              ": forward-mode differentiation is not implemented");
  return input.requires_grad() && at::GradMode::is_enabled();
}

void check_no_gradient(const char* op, const char* argument, const at::Tensor& input) {
  TORCH_CHECK(!wants_gradient(op, input), op, " is not differentiable with respect to argument '",
              argument, "', which therefore must not require a gradient. Detach it");
}

bool is_tracing_graph() {
  using enum c10::impl::TorchDispatchModeKey;
  return c10::impl::TorchDispatchModeTLS::get_mode(PROXY) ||
         c10::impl::TorchDispatchModeTLS::get_mode(FUNCTIONAL);
}

void attach_gradient(const char* op, const at::Tensor& output, const Tensors& inputs,
                     const Tensors& saved, SingleBackward backward, gradient::Captured captured,
                     Differentiable differentiable) {
  auto of_first = [backward = std::move(backward)](const Tensors& gradients,
                                                   const Tensors& tensors) {
    return backward(gradients[0], tensors);
  };
  attach_joint_gradient(op, {output}, inputs, saved, std::move(of_first), std::move(captured),
                        differentiable);
}

void attach_joint_gradient(const char* op, const Tensors& outputs, const Tensors& inputs,
                           const Tensors& saved, JointBackward backward,
                           gradient::Captured captured, Differentiable differentiable) {
  const auto node = c10::make_intrusive<gradient::GradientNode>(
      op, std::move(backward), std::move(captured), differentiable);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const at::Tensor& output : outputs) {
    const bool is_float =
        output.defined() && torch::autograd::isDifferentiableType(output.scalar_type());
    torch::autograd::set_history(is_float ? output : at::Tensor(), node);
  }
  node->save(saved, outputs);
}

void report_in_backward(const char* op, const at::Tensor& output, const char* reason,
                        const char* remedy) {
  if (!output.requires_grad()) return;
  output.register_hook([=](const at::Tensor& incoming) {
    static const auto reporter =
        typed_operator<decltype(gradient::report_and_copy)>("foothill::_report_hazard");
    if (!incoming.defined()) return incoming;
    // A graph keeps only a call whose result is used.
    const at::Tensor copy = call_below_autograd(reporter, incoming, op, reason, remedy);
    return is_tracing_graph() ? copy : incoming;
  });
}

}  // namespace foothill::npu
