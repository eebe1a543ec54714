// Softmax over attention scores, fused with a scale, a mask or a bias.

#include "kernels/rowwise/softmax.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_softmax_backward_data.h>

#include "torch/ops/core/autograd.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/core/shapes.h"

namespace foothill::npu::softmax_ops {
namespace {

/// What a hidden score becomes, so a row that is all hidden is uniform.
constexpr float kHiddenScore = -10000;

Tensor checked_mask(const Call& call, const char* name, const Tensor& x) {
  for (const c10::SymInt& size : x.sym_sizes().slice(2)) {
    call.require(size >= 32 && size <= 4096 && size % 32 == 0, "the last two dimensions of ", name,
                 " must be multiples of 32 from 32 to 4096, but got shape ", x.sym_sizes());
  }
  call.require(!call.flag("fixed_triu_mask"), "fixed_triu_mask must be False, but got True");
  Tensor mask = call.tensor("mask", {at::kBool});
  call.require(at::is_expandable_to(mask.sym_sizes(), x.sym_sizes()),
               "mask must broadcast to shape ", x.sym_sizes(), ", but got ", mask.sym_sizes());
  return mask;
}

Tensor softmax_gradient(const Tensor& dy, const Tensor& y) {
  return at::_softmax_backward_data(dy.to(at::kFloat), y.to(at::kFloat), -1, at::kFloat);
}

/// `x` is contiguous, and must outlive the result.
Scores masked_scores(const Call& call, const Tensor& x, const Tensor& mask) {
  Tensor whole = mask.expand(x.sizes());
  if (whole.stride(3) != 1) whole = whole.contiguous();
  const auto mask_of = [whole, data = whole.const_data_ptr<bool>(), sizes = whole.sizes().data(),
                        strides = whole.strides().data()](std::int64_t row) {
    const std::int64_t matrix = row / sizes[2];
    return data + matrix / sizes[1] * strides[0] + matrix % sizes[1] * strides[1] +
           row % sizes[2] * strides[2];
  };
  return {rows_of(x, x.size(3)), mask_of, call.single("scale"), kHiddenScore};
}

Results scaled_masked_softmax(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 4);
  const Tensor mask = checked_mask(call, "x", x);
  const Tensor y = call.empty_like(x);
  if (!call.has_values()) return {y};
  softmax(masked_scores(call, x.contiguous(), mask), mutable_rows_of(y, y.size(3)),
          kernel_context());
  return {y};
}

/// Upstream's operator reads the result. Autograd's reads `x`, since the result was rounded.
Results scaled_masked_softmax_backward(const Call& call) {
  const char* const name = call.spelling({"y", "x"});
  const Tensor x = call.tensor(name, kFloats, 4);
  const Tensor mask = checked_mask(call, name, x);
  const Tensor dy = call.like("y_grad", x);
  const Tensor dx = call.empty_like(x);
  if (!call.has_values()) return {dx};
  softmax_backward(masked_scores(call, x.contiguous(), mask), call.has("y"),
                   rows_of(dy.contiguous(), x.size(3)), output_data(dx), kernel_context());
  return {dx};
}

/// Upstream does not save `x`, so a program may overwrite it.
void save_scores(const Call& call, const Results& /*results*/, BackwardCall& backward) {
  backward.set("x", dense_copy(call.tensor("x")));
}

/// The kernel's gradient, or for a second derivative one that autograd can follow.
Results scaled_masked_softmax_gradient(const Call& call) {
  const Tensor dy = call.tensor("y_grad"), x = call.tensor("x"), mask = call.tensor("mask");
  if (!wants_gradient(call.op(), x) && !wants_gradient(call.op(), dy)) {
    return invoke("foothill::scaled_masked_softmax_backward", {dy, x, mask, call["scale"]});
  }
  const double scale = call.real("scale");
  const Tensor y = x.to(at::kFloat).mul(scale).masked_fill(mask, kHiddenScore).softmax(-1);
  return {softmax_gradient(dy, y).mul(scale).masked_fill(mask, 0).to(x.scalar_type())};
}

/// Swin's windows: x is (batch, windows, heads, S, S), or has its first two dimensions joined. The
/// mask varies by window and the bias by head.
Results masked_softmax_with_rel_pos_bias(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 4, 5);
  const c10::SymInt heads = x.sym_size(-3);
  const c10::SymInt rows = x.sym_size(-2);
  const c10::SymInt columns = x.sym_size(-1);
  const Tensor bias = call.shaped(
      "relative_pos_bias", {x.scalar_type()},
      {{heads, rows, columns}, {1, heads, rows, columns}, {1, 1, heads, rows, columns}});
  Tensor scores = x.to(at::kFloat).mul(call.real("scale_value")).add_(bias.flatten(0, -3));
  if (const Tensor mask = call.tensor("atten_mask", {x.scalar_type()}, 3, 5); mask.defined()) {
    const c10::SymInt windows = mask.sym_size(mask.dim() == 5 ? 1 : 0);
    call.shaped(
        "atten_mask", {},
        {{windows, rows, columns}, {windows, 1, rows, columns}, {1, windows, 1, rows, columns}});
    const c10::SymInt given = x.sym_size(-4);
    call.require(windows > 0 && (x.dim() == 5 ? given == windows : given % windows == 0),
                 "x must hold the ", windows, " windows of atten_mask, but got shape ",
                 x.sym_sizes());
    scores = scores.unflatten_symint(-4, {given / windows, windows})
                 .add(mask.reshape_symint({windows, 1, rows, columns}))
                 .flatten(-5, -4);
  }
  return {scores.softmax(-1).to(x.scalar_type())};
}

Results attn_softmax(const Call& call) {
  const Tensor scores = call.tensor("self", kFloats);
  scores.copy_(scores.softmax(-1));
  return {};
}

/// Turns the weights of `out = weights @ values` into the gradient of their scores.
Results attn_softmax_backward(const Call& call) {
  const Tensor weights = call.tensor("self", kFloats, 2, kMaxRank);
  const Tensor values = call.tensor("values", {weights.scalar_type()}, weights.dim());
  const c10::SymInt width = values.sym_size(-1);
  const Tensor dy =
      call.shaped("grad_output", {weights.scalar_type()}, {replace_last(weights, 1, {width})});
  call.check_shape("values", values, {replace_last(weights, 2, {weights.sym_size(-1), width})});
  weights.copy_(softmax_gradient(dy.to(at::kFloat).matmul(values.to(at::kFloat).mT()), weights));
  return {};
}

const std::string kGradient = "(Tensor y_grad, Tensor x, Tensor mask, Scalar scale) -> Tensor";

const Operators kOperators{
    {.schema = "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, "
               "bool fixed_triu_mask=False) -> Tensor",
     .run = scaled_masked_softmax,
     .gradient = Backward{.op = "foothill::scaled_masked_softmax_gradient",
                          .inputs = "x",
                          .bind = "y_grad=grad",
                          .setup = save_scores,
                          .twice = true},
     .tuned = true},
    {.schema = "foothill::scaled_masked_softmax_gradient" + kGradient,
     .run = scaled_masked_softmax_gradient,
     .gradient = Autodiff{},
     .decomposed = true},
    {.schema = "foothill::scaled_masked_softmax_backward" + kGradient,
     .run = scaled_masked_softmax_backward,
     .tuned = true,
     .name = "npu_scaled_masked_softmax"},
    {.schema = "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, "
               "Scalar scale, bool fixed_triu_mask) -> Tensor",
     .run = scaled_masked_softmax_backward,
     .tuned = true},
    {.schema = "npu_masked_softmax_with_rel_pos_bias(Tensor x, Tensor? atten_mask, "
               "Tensor relative_pos_bias, float scale_value=1.0, "
               "int inner_precision_mode=0) -> Tensor",
     .run = masked_softmax_with_rel_pos_bias,
     .lacks = "inner_precision_mode",
     .notes = "`scale_value` multiplies `x`, and not the bias or the mask (inferred)."},
    {.schema = "npu_attn_softmax_(Tensor(a!) self) -> Tensor(a!)", .run = attn_softmax},
    {.schema = "npu_attn_softmax_backward_(Tensor(a!) self, Tensor grad_output, Tensor values) -> "
               "Tensor(a!)",
     .run = attn_softmax_backward},
};

}  // namespace
}  // namespace foothill::npu::softmax_ops
