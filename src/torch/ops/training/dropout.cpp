// Operators of training: dropout, cross entropy and the statistics of norms.

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <cmath>
#include <tuple>

#include "torch/ops/core/bits.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::training {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// Dropout. These are traced through, so that a compiler sees their random draws.

/// Masks of bits are padded to a multiple of this many.
constexpr std::int64_t kMaskBlock = 128;

c10::SymInt whole_blocks(const c10::SymInt& count) {
  return (count + (kMaskBlock - 1)) / kMaskBlock * kMaskBlock;
}

void check_probability(const char* op, double p) {
  TORCH_CHECK(p >= 0 && p <= 1, op, ": dropout probability has to be between 0 and 1, but got ", p);
}

Call check_dropout(const char* op, const Tensor& self, double p) {
  const Call check(op, "self", self);
  check.check_tensor("self", self, kFloats);
  check_probability(op, p);
  return check;
}

/// Flags that are false with probability `p`.
Tensor draw(c10::SymIntArrayRef shape, c10::Device device, double p) {
  return at::empty_symint(shape, at::dtype(at::kBool).device(device)).bernoulli_(1 - p);
}

/// `kept` has at least as many flags as `values` has elements.
Tensor drop(const Tensor& values, const Tensor& kept, double p) {
  const Tensor flags =
      kept.flatten().narrow_symint(0, 0, values.sym_numel()).view_symint(values.sym_sizes());
  return values.mul(flags).mul(p == 1 ? 0 : 1 / (1 - p));
}

Pair dropout(const Tensor& self, double p) {
  check_dropout("_npu_dropout", self, p);
  const Tensor kept = draw({whole_blocks(self.sym_numel())}, self.device(), p);
  return {drop(self, kept, p), pack_bits(kept)};
}

Tensor draw_mask(c10::IntArrayRef size, double p, std::optional<c10::ScalarType> /*dtype*/,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pin_memory*/) {
  constexpr const char* kOp = "npu_dropout_gen_mask";
  check_probability(kOp, p);
  TORCH_CHECK(device && (device->is_privateuseone() || device->is_meta()), kOp,
              ": device must be an npu, but got ", device ? device->str() : "None");
  std::int64_t count = 1;
  for (const std::int64_t length : size) {
    TORCH_CHECK(length >= 0 && length <= 1 << 30 && !__builtin_mul_overflow(count, length, &count),
                kOp, ": size must be a shape with lengths of at most 2^30, but got ", size);
  }
  return pack_bits(draw({whole_blocks(count)}, *device, p));
}

Pair apply_mask(const Tensor& self, const Tensor& mask, double p) {
  const Call check = check_dropout("npu_dropout_do_mask", self, p);
  check.check_needed("mask", mask);
  check.check_tensor("mask", mask, {at::kByte});
  TORCH_CHECK(mask.sym_numel() * 8 >= self.sym_numel(), check.op(), ": mask must have a bit for ",
              "each of ", self.sym_numel(), " elements, but got ", mask.sym_numel(), " bytes");
  return {drop(self, unpack_bits(mask, self.sym_numel()), p), mask.clone()};
}

Tensor dropout_with_byte_mask(const Tensor& self, double p, bool train) {
  check_dropout("dropout_with_byte_mask", self, p);
  return train && p > 0 ? drop(self, draw(self.sym_sizes(), self.device(), p), p) : self;
}

std::tuple<Tensor, Tensor, Tensor> add_softmax_dropout(const Tensor& self, const Tensor& x1,
                                                       const at::Scalar& alpha, double p,
                                                       std::int64_t dim) {
  const Call check = check_dropout("npu_dropout_with_add_softmax", self, p);
  check.check_rank("self", self, 4, 4);
  check.check_needed("x1", x1);
  check.check_tensor("x1", x1, {self.scalar_type()});
  check.check_shape("x1", x1, {self.sym_sizes()});
  check.require(p < 1, "prob must be less than 1, but got ", p);
  check.require(dim == -1 || dim == 3, "dim must be the last, but got ", dim);
  const auto is_tiled = [](const c10::SymInt& size) { return size % 128 == 0 && size <= 512; };
  check.require(self.sym_size(0) * self.sym_size(1) % 32 == 0 && is_tiled(self.sym_size(2)) &&
                    is_tiled(self.sym_size(3)),
                "self must be [N, C, H, W] with N * C a multiple of 32, and H and W ",
                "128, 256, 384 or 512, but got ", self.sym_sizes());
  const Tensor added = x1.to(at::kFloat).view_as(x1);
  report_in_backward(check.op(), added,
                     "the chip gives x1 the result's gradient, as if there were no softmax",
                     "Detach x1, or use softmax and dropout.");
  const Tensor softmax = added.add(self, alpha).softmax(dim);
  const Tensor kept = draw({self.sym_numel()}, self.device(), p);
  return {kept.to(at::kByte), softmax.detach().to(self.scalar_type()),
          drop(softmax, kept, p).to(self.scalar_type())};
}

// Cross entropy.

Results cross_entropy_with_logits(const Call& call) {
  const Tensor self = call.tensor("self", kFloats, 2);
  const Tensor labels = call.shaped("labels", {self.scalar_type()}, {self.sym_sizes()});
  check_no_gradient(call.op(), "labels", labels);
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

// Norms.

std::vector<std::int64_t> all_axes_but(const Tensor& tensor, std::int64_t kept) {
  std::vector<std::int64_t> axes;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (axis != kept) axes.push_back(axis);
  }
  return axes;
}

/// The gradient of `torch.renorm`, which scales each slice whose norm is over `maxnorm`.
Results renorm_backward(const Call& call) {
  const Tensor self = call.tensor("self", kFloats);
  call.tensor("self", {}, 2, 8);
  const Tensor grad = call.shaped("grad", {self.scalar_type()}, {self.sym_sizes()}).to(at::kFloat);
  const auto axes = all_axes_but(self, call.axis("dim", self.dim()));
  const double p = call.real("p");
  const double most = call.real("maxnorm");
  call.require(p > 0 && most >= 0, "p must be positive and maxnorm at least 0, but ", "got ", p,
               " and ", most);
  const Tensor x = self.to(at::kFloat);
  const Tensor norm = x.norm(p, axes, /*keepdim=*/true);
  Tensor slope;  // Of the norm.
  if (std::isinf(p)) {
    const Tensor largest = x.abs().eq(norm);
    slope = x.sign().mul(largest).div(largest.sum(axes, /*keepdim=*/true));
  } else {
    slope = x.abs().div(norm).pow(p - 1).mul(x.sign()).masked_fill(x.eq(0), 0);
  }
  const Tensor inverse = norm.add(1e-7).reciprocal();
  const Tensor along = grad.mul(x).sum(axes, /*keepdim=*/true).mul(inverse);
  const Tensor scaled = grad.sub(slope.mul(along)).mul(inverse).mul(most);
  return {at::where(norm.gt(most), scaled, grad).to(self.scalar_type()).contiguous()};
}

Results channel_sums(const Call& call) {
  const Tensor x = call.tensor("input", kFloats).to(at::kFloat);
  call.require(x.dim() > 1, "a 0-dim or 1-dim input tensor has no channels, but got ", "shape ",
               x.sym_sizes());
  const auto axes = all_axes_but(x, 1);
  return {x.sum(axes), x.square().sum(axes)};
}

const Operators kComposed{
    {.schema = "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
     .run = cross_entropy_with_logits,
     .gradient = Autodiff{}},
    {.schema = "npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) "
               "-> Tensor",
     .run = renorm_backward},
    // Upstream ignores eps too.
    {.schema = "batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)",
     .run = channel_sums},
};

/// `sums` and `squares` are each rank's results of batch_norm_reduce. The schema does not say that
/// the running statistics are written, so this is traced through.
Pair gather_statistics(const Tensor& input, const Tensor& sums, const Tensor& squares,
                       const std::optional<Tensor>& running_mean,
                       const std::optional<Tensor>& running_var, double momentum, double eps,
                       const Tensor& counts) {
  const Call check("batch_norm_gather_stats_update", "input", input);
  check.check_rank("input", input, 2, 8);
  check.require(sums.defined() && squares.defined() && counts.defined(),
                "mean, invstd and counts must be tensors, but got None");
  check.check_tensor("counts", counts);
  check.check_rank("counts", counts, 1, 1);
  const auto expect = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    check.check_tensor(name, tensor, kFloats);
    check.check_shape(name, tensor, {shape});
  };
  expect("mean", sums, {counts.sym_size(0), input.sym_size(1)});
  expect("invstd", squares, sums.sym_sizes());
  expect("running_mean", or_undefined(running_mean), {input.sym_size(1)});
  expect("running_var", or_undefined(running_var), {input.sym_size(1)});

  const Tensor total = counts.to(at::kLong).sum();
  const Tensor mean = sums.to(at::kFloat).sum(0).div(total);
  const Tensor variance = squares.to(at::kFloat).sum(0).div(total).sub(mean.square());
  const auto update = [&](const Tensor& running, const Tensor& value) {
    if (running.defined()) running.copy_(running.to(at::kFloat).lerp(value, momentum));
  };
  update(or_undefined(running_mean), mean);
  update(or_undefined(running_var), variance);
  return {mean.to(sums.scalar_type()), variance.add(eps).rsqrt().to(sums.scalar_type())};
}

const Entries kTracedThrough{
    {.name = "npu::_npu_dropout", .tuned = false, .autograd = true},
    {.name = "npu::npu_dropout_gen_mask", .tuned = false},
    {.name = "npu::npu_dropout_do_mask", .tuned = false, .autograd = true},
    {.name = "npu::dropout_with_byte_mask", .tuned = false, .autograd = true},
    {.name = "npu::npu_dropout_with_add_softmax", .tuned = false, .autograd = true},
    {.name = "npu::batch_norm_gather_stats_update", .tuned = false},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)", TORCH_FN(dropout));
  m.def(
      "npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? layout=None, "
      "Device? device=None, bool? pin_memory=None) -> Tensor",
      TORCH_FN(draw_mask));
  m.def("npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
        TORCH_FN(apply_mask));
  m.def("dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor",
        TORCH_FN(dropout_with_byte_mask));
  m.def(
      "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim) -> "
      "(Tensor, Tensor, Tensor)",
      TORCH_FN(add_softmax_dropout));
  m.def(
      "batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, "
      "Tensor? running_mean, Tensor? running_var, float momentum, float eps, Tensor counts) -> "
      "(Tensor, Tensor)",
      TORCH_FN(gather_statistics));
}

}  // namespace foothill::npu::training
