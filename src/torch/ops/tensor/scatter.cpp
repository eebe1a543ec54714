// Operators that update a tensor: scattering into it, and the steps of Adam.

#include <ATen/core/List.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::updates {
namespace {

using at::Scalar;

/// Writes the call's updates into `target`, which is `self` or a copy of it.
using Scatter = void (*)(const Call& call, const Tensor& target);

template <Scatter kScatter>
Results into_copy(const Call& call) {
  const Tensor out = call.tensor("self").clone(at::MemoryFormat::Contiguous);
  kScatter(call, out);
  return {out};
}

template <Scatter kScatter>
Results in_place(const Call& call) {
  kScatter(call, call.tensor("self"));
  return {};
}

void scatter_nd(const Call& call, const Tensor& target) {
  const Tensor self =
      call.tensor("self", {at::kFloat, at::kHalf, at::kBFloat16, at::kBool, at::kLong, at::kChar});
  const Tensor indices = call.tensor("indices", kIndices);
  call.tensor("self", {}, 1, 8);
  call.tensor("indices", {}, 2, 8);
  const std::int64_t axes = indices.sym_size(-1).guard_int(__FILE__, __LINE__);
  call.require(axes >= 1 && axes <= self.dim(), "the last dimension of indices must ",
               "be from 1 to the rank of self, ", self.dim(), ", but got ", axes);
  c10::SymDimVector shape(indices.sym_sizes().slice(0, indices.dim() - 1));
  shape.append(self.sym_sizes().begin() + axes, self.sym_sizes().end());
  const Tensor updates = call.shaped("updates", {}, {shape});
  call.check_tensor("updates, like self,", updates, {self.scalar_type()});
  if (!call.has_values()) return;

  c10::List<std::optional<Tensor>> by_axis;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const Tensor along = indices.select(-1, axis);
    call.check_range(c10::str("indices[..., ", axis, "]").c_str(), integers_of(along), 0,
                     self.size(axis) - 1);
    by_axis.push_back(along.to(at::kLong));
  }
  target.index_put_(by_axis, updates);
}

/// Copies `update` into `target`, from position `start` along `axis`.
struct Placement {
  Tensor target;
  Tensor update;
  std::int64_t start;
};

/// Call every placement before it writes any.
void place(const Call& call, const std::vector<Placement>& placements, std::int64_t axis) {
  for (const auto& [target, update, start] : placements) {
    const std::int64_t last = target.size(axis) - update.size(axis);
    call.require(start >= 0 && start <= last, "indices must be from 0 to ", last,
                 " along axis, but got ", start);
  }
  for (const auto& [target, update, start] : placements) {
    target.narrow(axis, start, update.size(axis)).copy_(update);
  }
}

/// Updates have `entries` items of this shape, except that they may be shorter along `axis`.
void check_updates(const Call& call, const c10::SymInt& entries, c10::SymIntArrayRef item,
                   std::int64_t axis) {
  const Tensor updates = call.tensor("updates", {}, std::ssize(item) + 1);
  c10::SymDimVector shape{entries};
  shape.append(item.begin(), item.end());
  shape[axis + 1] = updates.sym_size(axis + 1).min(item[axis]);
  call.shaped("updates", {}, {shape});
  call.check_not_empty("updates", updates);
}

/// An index is where an update starts along `axis`, or else a pair of its batch entry and that.
void scatter_along(const Call& call, const Tensor& target, const Tensor& updates) {
  const std::int64_t axis = call.axis("axis", target.dim());
  call.require(axis > 0, "axis must not be the first, which is the batch");
  call.tensor("indices", {}, 1, 2);
  const c10::SymInt count = call.tensor("indices").sym_size(0);
  const bool paired = call.shaped("indices", kIndices, {{count}, {count, 2}}).dim() == 2;
  check_updates(call, count, target.sym_sizes().slice(1), axis - 1);
  if (!call.has_values()) return;
  const std::vector<std::int64_t> indices = call.integers("indices", 0);
  std::vector<Placement> placements;
  for (std::int64_t i = 0; i < updates.size(0); ++i) {
    const std::int64_t entry = paired ? indices[2 * i] : i;
    TORCH_CHECK(entry < target.size(0), call.op(), ": self has ", target.size(0),
                " batch entries, but an update is for entry ", entry);
    placements.push_back({target[entry], updates[i], indices[paired ? 2 * i + 1 : i]});
  }
  place(call, placements, axis - 1);
}

void scatter_plain(const Call& call, const Tensor& target) {
  call.tensor("self", {at::kFloat, at::kHalf, at::kBFloat16, at::kInt, at::kChar});
  call.tensor("self", {}, 2, 8);
  scatter_along(call, target, call.tensor("updates", {target.scalar_type()}));
}

void scatter_quantised(const Call& call, const Tensor& target) {
  call.tensor("self", {at::kChar});
  call.tensor("self", {}, 3, 8);
  call.tensor("indices", {at::kInt});
  call.word("reduce", {"update"});
  const std::int64_t last = target.dim() - 1;
  TORCH_CHECK(call.axis("quant_axis", target.dim()) == last && call.axis("axis", last + 1) != last,
              call.op(), ": quant_axis must be the last dimension and axis another, but got ",
              call.integer("quant_axis"), " and ", call.integer("axis"));
  const Tensor updates = call.tensor("updates", kHalves, target.dim());
  const c10::SymInt width = updates.sym_size(-1);
  call.require(width * updates.element_size() % 32 == 0,
               "the rows of updates must be a multiple of 32 bytes, but have ", width, " values");
  const auto per_column = [&](const char* name, Dtypes dtypes) {
    const Tensor given = call.tensor(name, dtypes);
    call.require(given.sym_numel() == width, name, " must have ", width, " values, but got shape ",
                 given.sym_sizes());
    return given.flatten().to(at::kFloat);
  };
  const Tensor steps = updates.div(per_column("quant_scales", {at::kFloat, at::kBFloat16}));
  if (call.given("quant_zero_points")) {
    steps.add_(per_column("quant_zero_points", {at::kInt, at::kBFloat16}));
  }
  scatter_along(call, target, to_int8(steps));
}

/// Item i of the list takes update i, unless the mask is 0 there.
void scatter_list(const Call& call, const Tensors& targets) {
  call.require(!targets.empty(), "self must hold a tensor, but is empty");
  const Tensor& first = targets.front();
  for (const Tensor& target : targets) {
    call.check_tensor("each of self", target, {first.scalar_type()});
    call.check_shape("each of self", target, {first.sym_sizes()});
  }
  call.word("reduce", {"update"});
  call.require<c10::NotImplementedError>(
      call.tensor("indices").dim() < 2 && call.integer("axis") < 0,
      "2-D indices and an axis from 0 are not implemented");
  const std::int64_t count = std::ssize(targets);
  const std::int64_t axis = call.axis("axis", first.dim());
  call.shaped("indices", kIndices, {{count}});
  const Tensor mask = call.shaped("mask", {at::kByte}, {{count}});
  const Tensor updates = call.tensor("updates", {first.scalar_type()});
  check_updates(call, count, first.sym_sizes(), axis);
  if (!call.has_values()) return;
  const std::vector<std::int64_t> starts = call.integers("indices");
  std::vector<Placement> placements;
  for (std::int64_t i = 0; i < count; ++i) {
    if (mask.defined() && !mask[i].is_nonzero()) continue;
    placements.push_back({targets[i], updates[i], starts[i]});
  }
  place(call, placements, axis);
}

Results scatter_list_into_copies(const Call& call) {
  Tensors copies = call.tensors("self");
  for (Tensor& copy : copies) copy = copy.clone(at::MemoryFormat::Contiguous);
  scatter_list(call, copies);
  return {copies};
}

Results scatter_list_in_place(const Call& call) {
  scatter_list(call, call.tensors("self"));
  return {};
}

constexpr const char* kListLimits = "2-D indices, and an axis that is not negative";

const Operators kScatters{
    {.schema = "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
     .run = into_copy<scatter_nd>},
    {.schema =
         "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
     .run = in_place<scatter_nd>},
    {.schema = "scatter_update(Tensor self, Tensor indices, Tensor updates, int axis) -> Tensor",
     .run = into_copy<scatter_plain>},
    {.schema =
         "scatter_update_(Tensor(a!) self, Tensor indices, Tensor updates, int axis) -> Tensor(a!)",
     .run = in_place<scatter_plain>},
    {.schema = "npu_quant_scatter(Tensor self, Tensor indices, Tensor updates, "
               "Tensor quant_scales, Tensor? quant_zero_points=None, int axis=-2, "
               "int quant_axis=-1, str reduce='update', int? dst_type=None, "
               "str? round_mode='rint') -> Tensor",
     .run = into_copy<scatter_quantised>,
     .lacks = "dst_type, round_mode"},
    {.schema = "npu_quant_scatter_(Tensor(a!) self, Tensor indices, Tensor updates, "
               "Tensor quant_scales, Tensor? quant_zero_points=None, int axis=-2, "
               "int quant_axis=-1, str reduce='update', int? dst_type=None, "
               "str? round_mode='rint') -> Tensor(a!)",
     .run = in_place<scatter_quantised>,
     .lacks = "dst_type, round_mode"},
    {.schema = "npu_scatter_list(Tensor[] self, Tensor indices, Tensor updates, Tensor? mask=None, "
               "str reduce='update', int axis=-2) -> Tensor[]",
     .run = scatter_list_into_copies,
     .limits = kListLimits},
    {.schema = "npu_scatter_list_(Tensor(a!)[] self, Tensor indices, Tensor updates, "
               "Tensor? mask=None, str reduce='update', int axis=-2) -> ()",
     .run = scatter_list_in_place,
     .limits = kListLimits},
};

using Triple = std::tuple<Tensor, Tensor, Tensor>;

/// The numbers that every Adam has.
struct Rates {
  double lr, beta1, beta2, epsilon;
};

/// One step of an Adam, on float32 values. Those that came as float32 are updated where they are.
class AdamStep {
 public:
  AdamStep(const char* op, const Tensor& grad, at::TensorList out, Dtypes dtypes)
      : check_(op, "grad", grad), out_(out) {
    TORCH_CHECK(out.size() == 3, op, ": out must be (var, m, v), but got ", out.size(), " tensors");
    check_.check_tensor("grad", grad, dtypes);
    var = widened("var", out[0], grad);
    m = widened("m", out[1], grad);
    v = widened("v", out[2], grad);
    for (const Tensor& written : out) check_writable(op, "each of out", written);
    for (const auto& [i, j] : {std::pair{0, 1}, {0, 2}, {1, 2}}) {
      TORCH_CHECK(!overlap(out[i], out[j]), op, ": var, m and v must not share memory, but out[", i,
                  "] and out[", j, "] do");
    }
  }

  /// Upstream hands each number to the chip in the dtype of the parameter.
  double rounded(const char* argument, const Scalar& given) const {
    const double exact = given.toDouble();
    const c10::ScalarType dtype = out_[0].scalar_type();
    const auto single = static_cast<float>(exact);
    if (dtype == at::kFloat) return single;
    const float value =
        dtype == at::kHalf ? float{c10::Half(single)} : float{c10::BFloat16(single)};
    // A power that has decayed to nothing does no harm.
    const bool vanishes = value == 0 && !std::string_view(argument).ends_with("_power");
    if (value != exact && (vanishes || value == 1)) {
      report_argument(check_.op(),
                      c10::str("the chip rounds ", argument, " to ", dtype_name(dtype),
                               ", in which ", exact, " is ", value),
                      "Keep the parameters and their moments in float32.");
    }
    return value;
  }

  /// Checks that `tensor` is like the gradient.
  Tensor widened(const char* argument, const Tensor& tensor, const Tensor& grad) const {
    check_.check_needed(argument, tensor);
    check_.check_tensor(argument, tensor, {grad.scalar_type()});
    check_.check_shape(argument, tensor, {grad.sym_sizes()});
    return tensor.to(at::kFloat);
  }

  void update_moments(const Tensor& g, const Rates& rates) const {
    m.mul_(rates.beta1).add_(g, 1 - rates.beta1);
    v.mul_(rates.beta2).addcmul_(g, g, 1 - rates.beta2);
  }

  Rates rates(const Scalar& lr, const Scalar& beta1, const Scalar& beta2,
              const Scalar& epsilon) const {
    return {rounded("lr", lr), rounded("beta1", beta1), rounded("beta2", beta2),
            rounded("epsilon", epsilon)};
  }

  Triple finish() const {
    if (out_[0].scalar_type() != at::kFloat) {
      out_[0].copy_(var);
      out_[1].copy_(m);
      out_[2].copy_(v);
    }
    return {out_[0], out_[1], out_[2]};
  }

  Tensor var;
  Tensor m;
  Tensor v;

 private:
  at::NoGradGuard untracked_;
  Call check_;
  at::TensorList out_;
};

/// The powers are those of the step before. With amsgrad, `max_grad_norm` is the largest v so far.
Triple apply_adam_w(const Scalar& beta1_power, const Scalar& beta2_power, const Scalar& lr,
                    const Scalar& weight_decay, const Scalar& beta1, const Scalar& beta2,
                    const Scalar& epsilon, const Tensor& grad,
                    const std::optional<Tensor>& max_grad_norm, std::optional<bool> amsgrad,
                    std::optional<bool> maximize, at::TensorList out) {
  const AdamStep step("npu_apply_adam_w", grad, out, kFloats);
  Tensor largest;
  if (amsgrad.value_or(false)) {
    TORCH_CHECK(or_undefined(max_grad_norm).defined(),
                "npu_apply_adam_w: if amsgrad is true, max_grad_norm input must be entered");
    largest = step.widened("max_grad_norm", or_undefined(max_grad_norm), grad);
  }
  if (largest.defined()) {
    report_argument("npu_apply_adam_w",
                    is_chip(Generation::k950)
                        ? "with amsgrad, the chip reads max_grad_norm and never updates it"
                        : "upstream supports amsgrad only on an Ascend 950, and never updates "
                          "max_grad_norm",
                    "Use torch.optim.AdamW, or keep the maximum of v up yourself.");
  } else if (or_undefined(max_grad_norm).defined()) {
    report_ignored("npu_apply_adam_w", "max_grad_norm", "without amsgrad, and clips nothing");
  }
  const Rates rates = step.rates(lr, beta1, beta2, epsilon);
  const double correction1 = 1 - step.rounded("beta1_power", beta1_power) * rates.beta1;
  const double correction2 = 1 - step.rounded("beta2_power", beta2_power) * rates.beta2;
  const double decay = step.rounded("weight_decay", weight_decay);
  step.update_moments((maximize.value_or(false) ? grad.neg() : grad).to(at::kFloat), rates);
  const Tensor denominator = (largest.defined() ? step.v.maximum(largest) : step.v)
                                 .div(correction2)
                                 .sqrt_()
                                 .add_(rates.epsilon);
  step.var.mul_(1 - rates.lr * decay).addcdiv_(step.m, denominator, -rates.lr / correction1);
  return step.finish();
}

/// TensorFlow's Adam: the powers are this step's, and epsilon meets the uncorrected root.
Triple apply_adam(const Scalar& beta1_power, const Scalar& beta2_power, const Scalar& lr,
                  const Scalar& beta1, const Scalar& beta2, const Scalar& epsilon,
                  const Tensor& grad, std::optional<bool> /*use_locking*/,
                  std::optional<bool> use_nesterov, at::TensorList out) {
  const AdamStep step("npu_apply_adam", grad, out, kFloats);
  const Rates rates = step.rates(lr, beta1, beta2, epsilon);
  const double rate = rates.lr * std::sqrt(1 - step.rounded("beta2_power", beta2_power)) /
                      (1 - step.rounded("beta1_power", beta1_power));
  const Tensor g = grad.to(at::kFloat);
  step.update_moments(g, rates);
  step.var.addcdiv_(use_nesterov.value_or(false) ? g.lerp(step.m, rates.beta1) : step.m,
                    step.v.sqrt().add_(rates.epsilon), -rate);
  return step.finish();
}

/// As NpuFusedBertAdam, with the norm of all gradients given.
Triple bert_apply_adam(const Scalar& lr, const Scalar& beta1, const Scalar& beta2,
                       const Scalar& epsilon, const Tensor& grad, const Scalar& max_grad_norm,
                       const Scalar& global_grad_norm, const Scalar& weight_decay,
                       const std::optional<Scalar>& step_size, std::int64_t adam_mode,
                       at::TensorList out) {
  const AdamStep step("npu_bert_apply_adam", grad, out, {at::kFloat, at::kHalf});
  TORCH_CHECK_NOT_IMPLEMENTED(adam_mode == 0 && !step_size,
                              "npu_bert_apply_adam: adam_mode and step_size are not implemented");
  const Rates rates = step.rates(lr, beta1, beta2, epsilon);
  const double decay = step.rounded("weight_decay", weight_decay);
  const double most = step.rounded("max_grad_norm", max_grad_norm);
  const double norm = step.rounded("global_grad_norm", global_grad_norm);
  step.update_moments(grad.to(at::kFloat).div(most > 0 ? std::max(norm / most, 1.0) : 1), rates);
  step.var.sub_(step.m.div(step.v.sqrt().add_(rates.epsilon)).add_(step.var, decay), rates.lr);
  return step.finish();
}

const Entries kAdams{
    {.name = "npu::npu_apply_adam_w", .tuned = false},
    {.name = "npu::npu_apply_adam", .tuned = false},
    {.name = "npu::npu_bert_apply_adam", .tuned = false, .lacks = "step_size, adam_mode"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  // Upstream also has forms without `out`, which only raise.
  m.def(
      "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, "
      "Scalar weight_decay, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, "
      "Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor(a!)[] out) -> "
      "(Tensor(a!), Tensor(a!), Tensor(a!))",
      TORCH_FN(apply_adam_w));
  m.def(
      "npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, "
      "Scalar beta2, Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov, *, "
      "Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!), Tensor(a!))",
      TORCH_FN(apply_adam));
  m.def(
      "npu_bert_apply_adam.out(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, "
      "Scalar max_grad_norm, Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, "
      "int adam_mode=0, *, Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!), Tensor(a!))",
      TORCH_FN(bert_apply_adam));
}

}  // namespace foothill::npu::updates
