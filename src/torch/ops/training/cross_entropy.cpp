// Cross-entropy losses of logits that one rank holds.

#include "torch/ops/core/autograd.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::cross_entropy_ops {
namespace {

/// The loss of a row is `-(of_target * log_prob[target] + sum(of_classes * log_prob))`.
struct Labels {
  Labels(const Call& call, const char* scores_name)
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
    target = call.indices("target", 0, classes - 1).unsqueeze(1);
    ignored = target.eq(ignore_index);

    Tensor weight = call.shaped("weight", {at::kFloat}, {{classes}});
    weight = weight.defined() ? weight.detach() : call.zeros({classes}, at::kFloat).add(1);
    const Tensor counted = weight.unsqueeze(1).gather(0, target).masked_fill(ignored, 0);
    of_target = counted.mul(1 - smoothing);
    of_classes = weight.mul(smoothing).div(classes);
    total_weight = counted.sum();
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
  Tensor target, ignored;  ///< Columns.
  Tensor of_target, of_classes, total_weight;
};

Results cross_entropy_loss(const Call& call) {
  check_no_gradient(call, "weight", call.tensor("weight"));
  const Labels labels(call, "input");
  const c10::ScalarType dtype = labels.scores.scalar_type();
  const Tensor log_prob = labels.scores.to(at::kFloat).contiguous().log_softmax(1);
  if (log_prob.requires_grad()) labels.check_differentiable();
  Tensor loss = log_prob.gather(1, labels.target).mul(labels.of_target);
  if (labels.smoothing > 0) loss = loss.add(log_prob.mul(labels.of_classes).sum(1, true));
  loss = loss.neg().masked_fill(labels.ignored, 0).flatten();
  if (labels.reduction != "none") loss = loss.sum(0, true);
  if (labels.reduction == "mean") loss = loss.div(labels.total_weight);
  return {loss.to(dtype), log_prob.detach().to(dtype), call.empty({0}, dtype),
          call.empty({0}, dtype)};
}

Results cross_entropy_loss_backward(const Call& call) {
  const Labels labels(call, "log_prob");
  labels.check_differentiable();
  for (const char* name : {"grad_zloss", "lse_for_zloss"}) {
    call.implemented(!call.given(name) || call.tensor(name).sym_numel() == 0, name);
  }
  const c10::ScalarType dtype = labels.scores.scalar_type();
  const Tensor dloss = labels.reduction == "none"
                           ? call.shaped("grad_loss", {dtype}, {{labels.scores.sym_size(0)}})
                           : call.shaped("grad_loss", {dtype}, {{1}, {}});
  const Tensor factors = labels.of_target.mul(dloss.reshape({-1, 1}));
  if (labels.reduction == "mean") factors.div_(labels.total_weight);
  const Tensor dx = labels.scores.to(at::kFloat).contiguous().exp().mul_(factors);
  return {dx.scatter_add_(1, labels.target, factors.neg()).to(dtype)};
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

const Operators kOperators{
    {.schema = "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, " +
               kOptions + ", bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = cross_entropy_loss,
     .gradient = Autodiff{.statistics = {1, 2, 3}},
     .lacks = "lse_square_scale_for_zloss, return_zloss",
     .notes = "A mean or a sum has shape `(1,)`. As upstream documents, every target must be a "
              "class, so -100 is refused. There is no gradient with `label_smoothing`, nor for a "
              "mean with `weight` or `ignore_index`."},
    {.schema = "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
               "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, " +
               kOptions + ") -> Tensor",
     .run = cross_entropy_loss_backward,
     .lacks = "lse_square_scale_for_zloss",
     .limits = "a `grad_zloss` or `lse_for_zloss` that is not empty"},
    {.schema = "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
     .run = cross_entropy_with_logits,
     .gradient = Autodiff{},
     .notes = "The gradient is inferred to be `softmax(self) - labels`, whatever the labels' sum."},
};

}  // namespace
}  // namespace foothill::npu::cross_entropy_ops
