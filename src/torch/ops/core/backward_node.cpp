#include "torch/ops/core/backward_node.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <cctype>
#include <mutex>
#include <string>

#include "torch/device/hazards/hazards.h"
#include "torch/ops/core/no_derivative.h"
#include "torch/torch_version.h"

namespace foothill::npu {
namespace backward_node {
namespace {

namespace compiled = torch::dynamo::autograd;

bool any_defined(const Tensors& tensors) { return std::ranges::any_of(tensors, &Tensor::defined); }

/// Holds the place of a tensor that autograd keeps.
const Tensor& placeholder() {
  static const auto* const tensor = new Tensor(at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::Meta), caffe2::TypeMeta::Make<float>(), at::kMeta));
  return *tensor;
}

Stack with_tensors(Stack values, const Tensors& tensors) {
  auto next = tensors.begin();
  for (c10::IValue& value : values)
    value = map_tensors(value, [&](const Tensor&) { return *next++; });
  return values;
}

class Node : public torch::autograd::Node {
 public:
  Node(const char* op, BackwardFunction backward, bool twice)
      : op_(op),
        called_(CompositeScope::current() != nullptr ? CompositeScope::current() : op),
        backward_(std::move(backward)),
        twice_(twice) {}

  /// Call it once the outputs have this node as their history.
  void save(Stack values, c10::ArrayRef<Tensor> outputs) {
    values_ = std::move(values);
    saved_.reserve(values_.size());
    for (c10::IValue& value : values_) {
      value = map_tensors(value, [&](const Tensor& tensor) {
        const auto is_it = [&](const Tensor& output) { return output.is_same(tensor); };
        saved_.emplace_back(tensor, std::ranges::any_of(outputs, is_it));
        return placeholder();
      });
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
    key.collect(std::string(op_));
    for (const c10::IValue& value : values_) {
      key.collect(c10::str(map_tensors(value, [](const Tensor&) { return Tensor(); })));
    }
    key.collect(saved_, /*is_output=*/true);
  }

  Tensors apply_with_saved(const Tensors& gradients, compiled::SwapSavedVariables& swap) override {
    using Packer = compiled::IValuePacker<Tensors>;
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    const auto run = [backward = backward_, values = values_, count = num_outputs()](
                         const Tensors& given, const std::vector<c10::IValue>& saved) {
      if (!any_defined(given)) return Tensors(count);
      return backward(given, with_tensors(values, Packer::unpack(saved[0])));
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
    Tensors results = backward_(gradients, with_tensors(values_, unpacked()));
    if (twice_ || !at::GradMode::is_enabled()) return results;
    for (Tensor& result : results) {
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
  BackwardFunction backward_;
  bool twice_;
  Stack values_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace
}  // namespace backward_node

void attach_backward(const char* op, c10::ArrayRef<Tensor> outputs, c10::ArrayRef<Tensor> inputs,
                     Stack saved, BackwardFunction backward, bool twice) {
  const auto node = make_autograd_node<backward_node::Node>(op, std::move(backward), twice);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const Tensor& output : outputs) {
    const bool is_float =
        output.defined() && torch::autograd::isDifferentiableType(output.scalar_type());
    torch::autograd::set_history(is_float ? output : Tensor(), node);
  }
  node->save(std::move(saved), outputs);
}

}  // namespace foothill::npu
