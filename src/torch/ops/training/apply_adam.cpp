// The steps of Adam. Upstream also has forms without `out`, which only raise.

#include <c10/core/GradMode.h>

#include <cmath>

#include "kernels/rowwise/adam.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::apply_adam_ops {
namespace {

Results update(const Call& call) {
  const Tensor grad = call.tensor("grad", kFloats);
  const Tensor least_v = call.like("least_v", grad);
  const std::array given{call.like("var", grad), call.like("m", grad), call.like("v", grad)};
  const AdamRule rule{call.single("beta1"), call.single("beta2"),        call.single("epsilon"),
                      call.single("rate"),  call.single("correction"),   call.single("keep"),
                      call.single("decay"), call.single("grad_divisor"), call.flag("nesterov")};
  if (!call.has_values()) return {};
  const std::array dense{given[0].contiguous(), given[1].contiguous(), given[2].contiguous()};
  adam(rule,
       {kernel_dtype(grad.scalar_type()), output_data(dense[0]), output_data(dense[1]),
        output_data(dense[2]), grad.contiguous().const_data_ptr(),
        least_v.defined() ? least_v.contiguous().const_data_ptr() : nullptr},
       grad.numel(), kernel_context());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (!dense[i].is_same(given[i])) given[i].copy_(dense[i]);
  }
  return {};
}

/// What the forms of Adam share.
struct AdamStep {
  AdamStep(const Call& call, Dtypes dtypes) : call(call), grad(call.tensor("grad", dtypes)) {
    call.require(out.size() == 3, "out must be (var, m, v), but got ", out.size(), " tensors");
    for (int i = 0; i < 3; ++i) {
      call.check_shape(std::array{"var", "m", "v"}[i], out[i], {grad.sym_sizes()});
      check_writable(call.op(), "each of out", out[i]);
      for (int j = 0; j < i; ++j) {
        call.require(!overlap(out[j], out[i]), "var, m and v must not share memory, but out[", j,
                     "] and out[", i, "] do");
      }
    }
  }

  /// Upstream hands each number to the chip in the dtype of the parameter.
  double number(const char* name) const {
    const double exact = call.real(name);
    const c10::ScalarType dtype = grad.scalar_type();
    const auto single = static_cast<float>(exact);
    if (dtype == at::kFloat) return single;
    const float value =
        dtype == at::kHalf ? float{c10::Half(single)} : float{c10::BFloat16(single)};
    // A power that has decayed to nothing does no harm.
    const bool vanishes = value == 0 && !std::string_view(name).ends_with("_power");
    if (value != exact && (vanishes || value == 1)) {
      report_argument(call.op(),
                      c10::str("the chip rounds ", name, " to ", dtype_name(dtype), ", in which ",
                               exact, " is ", value),
                      "Keep the parameters and their moments in float32.");
    }
    return value;
  }

  /// The arguments mean what they do in AdamRule.
  Results take(double rate, std::initializer_list<std::pair<const char*, c10::IValue>> rest) const {
    invoke("foothill::adam_update_", {out[0], out[1], out[2], grad, beta1, beta2, epsilon, rate},
           rest);
    return {out[0], out[1], out[2]};
  }

  const c10::NoGradGuard untracked;
  const Call& call;
  const Tensor grad;
  const Tensors out = call.tensors("out", {grad.scalar_type()});
  const double lr = number("lr"), epsilon = number("epsilon");
  const double beta1 = number("beta1"), beta2 = number("beta2");
};

Results apply_adam_w(const Call& call) {
  const AdamStep step(call, kFloats);
  Tensor max_v;
  if (call.flag("amsgrad")) {
    call.require(call.given("max_grad_norm"),
                 "if amsgrad is true, max_grad_norm input must be entered");
    max_v = call.like("max_grad_norm", step.grad);
    report_argument(call.op(),
                    is_chip(Generation::k950)
                        ? "with amsgrad, the chip reads max_grad_norm and never updates it"
                        : "upstream supports amsgrad only on an Ascend 950, and never updates "
                          "max_grad_norm",
                    "Use torch.optim.AdamW, or keep the maximum of v up yourself.");
  } else if (call.given("max_grad_norm")) {
    // Also while it is traced, since a graph holds only the parts.
    report_argument(call.op(), "the chip ignores max_grad_norm without amsgrad, and clips nothing",
                    "Leave max_grad_norm out, or get its effect in another way.");
  }
  const double correction1 = 1 - step.number("beta1_power") * step.beta1;
  const double correction2 = 1 - step.number("beta2_power") * step.beta2;
  const double decay = step.number("weight_decay");
  return step.take(step.lr / correction1, {{"correction", correction2},
                                           {"keep", 1 - step.lr * decay},
                                           {"grad_divisor", call.flag("maximize") ? -1.0 : 1.0},
                                           {"least_v", max_v.defined() ? max_v : c10::IValue()}});
}

/// TensorFlow's Adam: the powers are this step's, and epsilon meets the uncorrected root.
Results apply_adam(const Call& call) {
  const AdamStep step(call, kFloats);
  const double rate =
      step.lr * std::sqrt(1 - step.number("beta2_power")) / (1 - step.number("beta1_power"));
  return step.take(rate, {{"nesterov", call.flag("use_nesterov")}});
}

Results bert_apply_adam(const Call& call) {
  const AdamStep step(call, {at::kFloat, at::kHalf});
  const double decay = step.number("weight_decay");
  const double max_norm = step.number("max_grad_norm");
  const double norm = step.number("global_grad_norm");
  const double divisor = max_norm > 0 ? std::max(norm / max_norm, 1.0) : 1;
  return step.take(step.lr, {{"decay", decay}, {"grad_divisor", divisor}});
}

const std::string kOut = ", *, Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!), Tensor(a!))";

const Operators kOperators{
    {.schema = "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, "
               "Scalar weight_decay, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, "
               "Tensor? max_grad_norm, bool? amsgrad, bool? maximize" +
               kOut,
     .run = apply_adam_w,
     .tuned = true,
     .decomposed = true,
     .notes =
         "It takes the step of `torch.optim.AdamW`, and the powers count the earlier steps. Each "
         "number is first rounded to the parameter's dtype, and one that becomes 0 or 1 is a "
         "hazard. With `amsgrad`, `max_grad_norm` is the maximum of `v`, which a chip never "
         "updates; without, it is ignored. Both are hazards."},
    {.schema = "npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, "
               "Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, bool? use_locking, "
               "bool? use_nesterov" +
               kOut,
     .run = apply_adam,
     .tuned = true,
     .decomposed = true,
     .ignores = "use_locking",
     .notes = "It rounds its numbers as `npu_apply_adam_w` does."},
    {.schema = "npu_bert_apply_adam.out(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, "
               "Tensor grad, Scalar max_grad_norm, Scalar global_grad_norm, Scalar weight_decay, "
               "Scalar? step_size=None, int adam_mode=0" +
               kOut,
     .run = bert_apply_adam,
     .tuned = true,
     .decomposed = true,
     .lacks = "step_size, adam_mode",
     .notes = "It is inferred to take the step of `NpuFusedBertAdam`, with the gradient's norm "
              "given. It rounds its numbers as `npu_apply_adam_w` does."},
    {.schema = "foothill::adam_update_(Tensor(a!) var, Tensor(b!) m, Tensor(c!) v, Tensor grad, "
               "float beta1, float beta2, float epsilon, float rate, float correction=1., "
               "float keep=1., float decay=0., float grad_divisor=1., bool nesterov=False, "
               "Tensor? least_v=None) -> ()",
     .run = update,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::apply_adam_ops
