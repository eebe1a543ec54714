#include "torch/ops/gradient.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <mutex>
#include <string>

namespace foothill::npu {
namespace gradient {
namespace {

namespace compiled = torch::dynamo::autograd;
using Captured = std::optional<std::vector<c10::IValue>>;

class GradientNode : public torch::autograd::Node {
 public:
  GradientNode(const char* name, Backward backward, Captured captured)
      : name_(name), backward_(std::move(backward)), captured_(std::move(captured)) {}

  /// Call it once `output` has this node as its history.
  void save(const Tensors& tensors, const at::Tensor& output) {
    saved_.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) saved_.emplace_back(tensor, tensor.is_same(output));
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(captured_, name_, ": compiled autograd is not implemented");
    key.collect(c10::str(name_, " ", c10::Join(" ", *captured_)));
    key.collect(saved_, /*is_output=*/true);
  }

  Tensors apply_with_saved(const Tensors& gradients, compiled::SwapSavedVariables& swap) override {
    using Packer = compiled::IValuePacker<Tensors>;
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    const auto run = [backward = backward_, count = num_outputs()](
                         const Tensors& given, const std::vector<c10::IValue>& saved) {
      return given[0].defined() ? backward(given[0], Packer::unpack(saved[0])) : Tensors(count);
    };
    swap.before(saved_);
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound = compiler->bind_function(
        swap.get_py_compiler(), name_, run, {Packer::packed_type()}, /*is_custom_function=*/true);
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
    if (!gradients[0].defined()) return Tensors(num_outputs());
    const std::scoped_lock lock(mutex_);
    return backward_(gradients[0], unpacked());
  }

  const char* name_;
  Backward backward_;
  Captured captured_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace
}  // namespace gradient

bool wants_gradient(const char* op, const at::Tensor& input) {
  if (!input.defined()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(/*level=*/0).defined(), op,
                              ": forward-mode differentiation is not implemented");
  return input.requires_grad() && at::GradMode::is_enabled();
}

void attach_gradient(const char* node_name, const at::Tensor& output, const Tensors& inputs,
                     const Tensors& saved, Backward backward,
                     std::optional<std::vector<c10::IValue>> captured) {
  const auto node = c10::make_intrusive<gradient::GradientNode>(node_name, std::move(backward),
                                                                std::move(captured));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(output, node);
  node->save(saved, output);
}

}  // namespace foothill::npu
