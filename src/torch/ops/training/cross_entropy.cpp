// Cross-entropy losses of logits that one rank holds.

#include "kernels/rowwise/cross_entropy.h"

#include <numeric>

#include "torch/ops/core/autograd.h"
#include "torch/ops/core/floats.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::cross_entropy_ops {
namespace {

struct Operands {
  Operands(const Call& call, const char* scores_name)
      : call(call), scores(call.tensor(scores_name, kFloats, 2)) {
    const c10::SymInt rows = scores.sym_size(0);
    const c10::SymInt classes = scores.sym_size(1);
    call.check_not_empty(scores_name, scores);
    call.require(rows <= 200000, scores_name, " must have at most 200000 rows, but got shape ",
                 scores.sym_sizes());
    call.require(smoothing >= 0 && smoothing < 1,
                 "label_smoothing must be at least 0 and below 1, but got ", smoothing);
    call.require(classes > ignore_index, "ignore_index must be below the ", classes,
                 " classes, but got ", ignore_index);
    call.shaped("target", {at::kLong}, {{rows}});
    weight = call.shaped("weight", {at::kFloat}, {{classes}});
  }

  void check_differentiable() const {
    call.require(smoothing == 0, "a gradient needs a label_smoothing of 0, but got ", smoothing);
    call.require(reduction != "mean" || (!call.given("weight") && ignore_index < 0),
                 "with reduction 'mean', a gradient needs the default weight and ignore_index");
  }

  const Call& call;
  Tensor scores;
  std::string_view reduction = call.word("reduction", {"mean", "sum", "none"});
  double smoothing = call.real("label_smoothing");
  std::int64_t ignore_index = call.integer("ignore_index");
  Tensor weight;
};

/// The values of the targets, and what each row counts for.
struct Labels {
  explicit Labels(const Operands& in)
      : targets(in.call.integers("target", 0, in.scores.size(1) - 1)),
        of_classes(floats_of(in.weight)) {
    double total = 0;
    for (const std::int64_t target : targets) {
      const float weight = in.weight.defined() ? of_classes[target] : 1;
      of_targets.push_back(target == in.ignore_index ? 0 : weight);
      total += of_targets.back();
      of_targets.back() *= static_cast<float>(1 - in.smoothing);
    }
    divisor = in.reduction == "mean" ? total : 1;
    of_classes.resize(in.smoothing > 0 ? in.scores.size(1) : 0, 1);
    const double share = in.smoothing / static_cast<double>(in.scores.size(1));
    for (float& weight : of_classes) weight = static_cast<float>(weight * share);
  }

  CrossEntropy of(const Tensor& dense) const {
    return {rows_of(dense, dense.size(1)), targets.data(), of_targets.data(),
            of_classes.empty() ? nullptr : of_classes.data()};
  }

  Integers targets;
  std::vector<float> of_targets, of_classes;
  double divisor;
};

Results forward(const Call& call) {
  const Operands in(call, "input");
  const c10::ScalarType dtype = in.scores.scalar_type();
  const bool reduces = in.reduction != "none";
  const Tensor loss = call.empty({reduces ? 1 : in.scores.sym_size(0)}, dtype);
  const Tensor log_prob = call.empty_like(in.scores);
  if (call.has_values()) {
    const Labels labels(in);
    std::vector<float> losses(labels.targets.size());
    cross_entropy(labels.of(in.scores.contiguous()), output_data(log_prob), losses.data(),
                  kernel_context());
    for (std::size_t row = 0; row < losses.size(); ++row) {
      if (labels.targets[row] == in.ignore_index) losses[row] = 0;
    }
    const double sum = std::accumulate(losses.begin(), losses.end(), 0.0);
    if (reduces) losses = {static_cast<float>(sum / labels.divisor)};
    write_floats(losses, loss);
  }
  return {loss, log_prob, call.empty({0}, dtype), call.empty({0}, dtype)};
}

/// Upstream does not save the logits, so a program may overwrite them.
void setup_backward(const Call& call, const Results& /*results*/, BackwardCall& backward) {
  const Operands in(call, "input");
  in.check_differentiable();
  backward.set("input", dense_copy(in.scores));
}

/// Upstream's operator reads `log_prob`. Autograd's reads the logits, which were not rounded.
Results backward(const Call& call) {
  const Operands in(call, call.spelling({"log_prob", "input"}));
  in.check_differentiable();
  for (const char* name : {"grad_zloss", "lse_for_zloss"}) {
    call.implemented(!call.given(name) || call.tensor(name).sym_numel() == 0, name);
  }
  const c10::ScalarType dtype = in.scores.scalar_type();
  const Tensor dloss = in.reduction == "none"
                           ? call.shaped("grad_loss", {dtype}, {{in.scores.sym_size(0)}})
                           : call.shaped("grad_loss", {dtype}, {{1}, {}});
  const Tensor dx = call.empty_like(in.scores);
  if (!call.has_values()) return {dx};
  Labels labels(in);
  const std::vector<float> dlosses = floats_of(dloss);
  for (std::size_t row = 0; row < labels.targets.size(); ++row) {
    labels.of_targets[row] *= static_cast<float>(dlosses[row % dlosses.size()] / labels.divisor);
  }
  cross_entropy_backward(labels.of(in.scores.contiguous()), call.has("log_prob"), output_data(dx),
                         kernel_context());
  return {dx};
}

/// The kernel's gradient, or for a second derivative one that autograd can follow.
Results gradient(const Call& call) {
  const Operands in(call, "input");
  const Tensor dloss = call.tensor("grad_loss"), target = call.tensor("target");
  if (!wants_gradient(call.op(), in.scores) && !wants_gradient(call.op(), dloss)) {
    return invoke("foothill::cross_entropy_backward",
                  {dloss, in.scores, target, call["weight"], call["reduction"],
                   call["ignore_index"], call["label_smoothing"]});
  }
  Tensor factors = dloss.to(at::kFloat).mul(target.ne(in.ignore_index));
  if (in.weight.defined()) factors = factors.mul(in.weight.index_select(0, target));
  if (in.reduction == "mean") factors = factors.div(target.sym_size(0));
  factors = factors.unsqueeze(1);
  const Tensor dx = in.scores.softmax(1, at::kFloat).mul(factors);
  return {dx.scatter_add(1, target.unsqueeze(1), factors.neg()).to(in.scores.scalar_type())};
}

Results cross_entropy_with_logits(const Call& call) {
  const Tensor self = call.tensor("self", kFloats, 2);
  const Tensor labels = call.like("labels", self);
  check_no_gradient(call, "labels", labels);
  // Upstream's gradient is softmax - labels, which is the loss's own only if the labels sum to 1.
  const Tensor logits = self.to(at::kFloat);
  const Tensor weights = labels.to(at::kFloat);
  Tensor loss = logits.detach().log_softmax(1).mul(weights).sum(1).neg();
  if (logits.requires_grad()) {
    const Tensor with_that_gradient = logits.logsumexp(1).sub(logits.mul(weights).sum(1));
    loss = loss.add(with_that_gradient.sub(with_that_gradient.detach()));
  }
  return {loss.to(self.scalar_type())};
}

const std::string kOptions =
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
    "float lse_square_scale_for_zloss=0.0";
const std::string kGradient =
    "(Tensor grad_loss, Tensor input, Tensor target, Tensor? weight, str reduction, "
    "int ignore_index, float label_smoothing) -> Tensor";

const Operators kOperators{
    {.schema = "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, " +
               kOptions + ", bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = forward,
     .gradient = Backward{.op = "foothill::cross_entropy_gradient",
                          .inputs = "input",
                          .bind = "grad_loss=grad",
                          .setup = setup_backward,
                          .twice = true},
     .tuned = true,
     .lacks = "lse_square_scale_for_zloss, return_zloss",
     .notes = "A mean or a sum has shape `(1,)`. As upstream documents, every target must be a "
              "class, so -100 is refused. There is no gradient with `label_smoothing`, nor for a "
              "mean with `weight` or `ignore_index`."},
    {.schema = "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
               "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, " +
               kOptions + ") -> Tensor",
     .run = backward,
     .tuned = true,
     .lacks = "lse_square_scale_for_zloss",
     .limits = "a `grad_zloss` or `lse_for_zloss` that is not empty"},
    {.schema = "foothill::cross_entropy_gradient" + kGradient,
     .run = gradient,
     .gradient = Autodiff{},
     .decomposed = true},
    {.schema = "foothill::cross_entropy_backward" + kGradient,
     .run = backward,
     .tuned = true,
     .name = "npu_cross_entropy_loss"},
    {.schema = "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
     .run = cross_entropy_with_logits,
     .gradient = Autodiff{},
     .notes = "The gradient is inferred to be `softmax(self) - labels`, whatever the labels' sum."},
};

}  // namespace
}  // namespace foothill::npu::cross_entropy_ops
