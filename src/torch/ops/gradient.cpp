#include "torch/ops/gradient.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <mutex>
#include <string>

namespace foothill::npu {
namespace {

class GradientNode : public torch::autograd::Node {
 public:
  GradientNode(const char* name, const Tensors& saved, Backward backward)
      : name_(name), backward_(std::move(backward)) {
    saved_.reserve(saved.size());
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    if (!gradients[0].defined()) return Tensors(num_outputs());
    const std::scoped_lock lock(mutex_);
    Tensors saved;
    saved.reserve(saved_.size());
    for (const torch::autograd::SavedVariable& variable : saved_) {
      saved.push_back(variable.unpack());
    }
    return backward_(gradients[0], saved);
  }

  const char* name_;
  Backward backward_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace

bool wants_gradient(const char* op, const at::Tensor& input) {
  if (!input.defined()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(/*level=*/0).defined(), op,
                              ": forward-mode differentiation is not implemented");
  return input.requires_grad() && at::GradMode::is_enabled();
}

void attach_gradient(const char* node_name, const at::Tensor& output, const Tensors& inputs,
                     const Tensors& saved, Backward backward) {
  const auto node = c10::make_intrusive<GradientNode>(node_name, saved, std::move(backward));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(output, node);
}

}  // namespace foothill::npu
