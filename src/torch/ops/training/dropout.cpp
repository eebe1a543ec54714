// Dropout. Compilers see through these operators, and so see their random draws.

#include <ATen/ops/empty.h>

#include "torch/ops/core/autograd.h"
#include "torch/ops/core/bits.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::dropout_ops {
namespace {

double probability(const Call& call) {
  const double p = call.real(call.spelling({"p", "prob"}));
  call.require(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  return p;
}

/// A mask of bits is padded to whole blocks.
c10::SymInt whole_blocks(const c10::SymInt& count) {
  constexpr std::int64_t kMaskBlock = 128;
  return (count + (kMaskBlock - 1)) / kMaskBlock * kMaskBlock;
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

Results dropout(const Call& call) {
  const Tensor self = call.tensor("self", kFloats);
  const double p = probability(call);
  const Tensor kept = draw({whole_blocks(self.sym_numel())}, self.device(), p);
  return {drop(self, kept, p), pack_bits(kept)};
}

Results gen_mask(const Call& call) {
  const double p = probability(call);
  const auto device = call["device"].toOptional<c10::Device>();
  call.require(device && (device->is_privateuseone() || device->is_meta()),
               "device must be an npu, but got ", call["device"]);
  std::int64_t count = 1;
  for (const std::int64_t length : call.integers("size", 0, 1 << 30)) {
    call.require(!__builtin_mul_overflow(count, length, &count),
                 "size must have fewer than 2^63 elements, but got ", call["size"]);
  }
  return {pack_bits(draw({whole_blocks(count)}, *device, p))};
}

Results do_mask(const Call& call) {
  const Tensor self = call.tensor("self", kFloats);
  const double p = probability(call);
  const Tensor mask = call.tensor("mask", {at::kByte});
  call.require(mask.sym_numel() * 8 >= self.sym_numel(), "mask must have a bit for each of ",
               self.sym_numel(), " elements, but got ", mask.sym_numel(), " bytes");
  return {drop(self, unpack_bits(mask, self.sym_numel()), p), mask.clone()};
}

Results dropout_with_byte_mask(const Call& call) {
  const Tensor self = call.tensor("self", kFloats);
  const double p = probability(call);
  if (!call.flag("train") || p == 0) return {self};
  return {drop(self, draw(self.sym_sizes(), self.device(), p), p)};
}

Results dropout_with_add_softmax(const Call& call) {
  const Tensor self = call.tensor("self", kFloats, 4);
  const Tensor x1 = call.like("x1", self);
  const double p = probability(call);
  call.require(p < 1, "prob must be less than 1, but got ", p);
  const auto is_tiled = [](const c10::SymInt& size) { return size % 128 == 0 && size <= 512; };
  call.require(self.sym_size(0) * self.sym_size(1) % 32 == 0 && is_tiled(self.sym_size(2)) &&
                   is_tiled(self.sym_size(3)),
               "self must be [N, C, H, W] with N * C a multiple of 32, and H and W ",
               "128, 256, 384 or 512, but got ", self.sym_sizes());
  const Tensor added = x1.to(at::kFloat).view_as(x1);
  report_in_backward(call, added,
                     "the chip gives x1 the result's gradient, as if there were no softmax",
                     "Detach x1, or use softmax and dropout.");
  const Tensor softmax = added.add(self, call.single("alpha")).softmax(call.mode("dim", {-1, 3}));
  const Tensor kept = draw({self.sym_numel()}, self.device(), p);
  return {kept.to(at::kByte), softmax.detach().to(self.scalar_type()),
          drop(softmax, kept, p).to(self.scalar_type())};
}

constexpr const char* kMaskNotes =
    "It is inferred that a byte of the mask holds eight flags, the first in its lowest bit.";

const Operators kOperators{
    {.schema = "_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)",
     .run = dropout,
     .gradient = Autodiff{},
     .decomposed = true,
     .notes = kMaskNotes},
    {.schema = "npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, "
               "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
     .run = gen_mask,
     .decomposed = true,
     .any_device = true,
     .ignores = "dtype, layout, pin_memory",
     .notes = kMaskNotes},
    {.schema = "npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
     .run = do_mask,
     .gradient = Autodiff{},
     .decomposed = true,
     .notes = kMaskNotes},
    {.schema = "dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor",
     .run = dropout_with_byte_mask,
     .gradient = Autodiff{},
     .decomposed = true},
    {.schema = "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, "
               "int dim) -> (Tensor, Tensor, Tensor)",
     .run = dropout_with_add_softmax,
     .gradient = Autodiff{},
     .decomposed = true,
     .notes = "The gradient of `x1` is a hazard: a chip gives it the result's, unchanged."},
};

}  // namespace
}  // namespace foothill::npu::dropout_ops
