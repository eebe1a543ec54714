// Storage formats. A cast moves no element: it copies the logical bytes and changes the tag.

#include "torch/device/memory/format.h"

#include <ATen/ops/clone_native.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <optional>

#include "torch/device/memory/empty.h"
#include "torch/device/memory/memory_format.h"
#include "torch/device/runtime/runtime.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"

namespace foothill::npu::format_ops {
namespace {

/// customize_dtype and input_dtype choose the width of a chip's blocks, which only its raw bytes
/// would show. Every value gives the same logical tensor.
using BlockHint = std::optional<std::int64_t>;

/// The base format whose axes a format tiles; nothing if `code` is no format of a tensor.
std::optional<Format> family_of(std::int64_t code) {
  if (code < 0 || code > static_cast<std::int64_t>(Format::kFractalNzC08)) return std::nullopt;
  switch (const auto format = static_cast<Format>(code)) {
    case Format::kNchw:
    case Format::kNc1hwc0:
    case Format::kFractalZ:
      return Format::kNchw;
    case Format::kNhwc:
      return Format::kNhwc;
    case Format::kNcdhw:
    case Format::kNdhwc:
    case Format::kNdc1hwc0:
    case Format::kFractalZ3d:
      return Format::kNcdhw;
    default:
      return format == Format::kNd || is_nz(format) ? std::optional(Format::kNd) : std::nullopt;
  }
}

Format checked_format(const char* op, std::int64_t code) {
  TORCH_CHECK(family_of(code), op, ": acl_format must be one of 0 to 4, 27, 29, 30, 32, 33 or 50 ",
              "to 54, but got ", code);
  return static_cast<Format>(code);
}

void check_on_npu(const char* op, const char* argument, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() || tensor.is_meta(), op,
              ": Expected NPU tensor, please check whether the input tensor device is correct: ",
              argument, " is on ", tensor.device());
}

/// The format that a new tensor gets when `wanted` is asked for: one that its rank can have.
Format fitted(Format wanted, std::int64_t rank) {
  if (rank == 0 || (is_nz(wanted) && rank < 2)) return Format::kNd;
  if (wanted == Format::kNcdhw) return default_format(rank);
  return wanted == Format::kNchw && rank != 4 ? Format::kNd : wanted;
}

std::int64_t get_npu_format(const at::Tensor& self) {
  check_on_npu("get_npu_format", "self", self);
  return static_cast<std::int64_t>(format_of(self));
}

at::Tensor format_cast(const at::Tensor& self, std::int64_t acl_format,
                       BlockHint /*customize_dtype*/, BlockHint /*input_dtype*/) {
  check_on_npu("npu_format_cast", "self", self);
  Format to = checked_format("npu_format_cast", acl_format);
  if (self.is_meta()) return self.clone();
  const Format from = format_of(self);
  if (is_nz(to) && self.dim() < 2) to = Format::kNd;
  if (to == from) return self;
  if (is_base(from) && is_base(to)) {
    set_format(self, to);  // Upstream too relabels its input.
    return self;
  }
  // Leaving a tiled format, ND at rank 4 is reported as NCHW.
  if (to == Format::kNd && self.dim() == 4 && !is_nz(from)) to = Format::kNchw;
  at::Tensor result =
      self.is_non_overlapping_and_dense()
          ? empty_strided(self.sizes(), self.strides(), self.scalar_type(), self.device())
          : empty(self.sizes(), self.scalar_type(), self.device());
  result.copy_(self);
  set_format(result, fitted(to, self.dim()));
  return result;
}

at::Tensor& format_cast_in_place(at::Tensor& self, std::int64_t acl_format,
                                 BlockHint customize_dtype, BlockHint input_dtype) {
  const at::AutoDispatchBelowADInplaceOrView values_stay_the_same;
  const at::Tensor cast = format_cast(self, acl_format, customize_dtype, input_dtype);
  // Only `self` moves to the new storage. Its other views keep the old one, as upstream's do.
  if (self.is_meta() || cast.is_same(self)) return self;
  self.set_(cast);
  // The copy has done any lazy negation or conjugation.
  self._set_neg(false);
  self._set_conj(false);
  return self;
}

/// Writes `src` into `self`, which keeps its format.
at::Tensor& format_cast_into(at::Tensor& self, const at::Tensor& src, BlockHint /*customize_dtype*/,
                             BlockHint /*input_dtype*/) {
  check_on_npu("npu_format_cast_", "self", self);
  check_on_npu("npu_format_cast_", "src", src);
  return self.copy_(src);
}

at::Tensor format_cast_like(const at::Tensor& self, const at::Tensor& dst,
                            BlockHint customize_dtype, BlockHint input_dtype) {
  check_on_npu("npu_format_cast", "dst", dst);
  return format_cast(self, get_npu_format(dst), customize_dtype, input_dtype);
}

/// `Target` is a format's number, or a tensor that has the format. A traced graph keeps that
/// tensor, because a fake one has no format to read.
template <class Target>
at::Tensor format_cast_with_gradient(const at::Tensor& self, Target target,
                                     BlockHint customize_dtype, BlockHint input_dtype) {
  static const auto op = typed_operator<decltype(format_cast_with_gradient<Target>)>(
      "npu::npu_format_cast", std::is_integral_v<Target> ? "" : "Tensor");
  at::Tensor out = call_below_autograd(op, self, target, customize_dtype, input_dtype);
  if (out.is_same(self) || !wants_gradient("npu_format_cast", self)) return out;
  attach_gradient(
      "npu_format_cast", out, {self}, {},
      [](const at::Tensor& gradient, const Tensors&) { return Tensors{gradient}; },
      kNothingCaptured, Differentiable::kAgain);
  return out;
}

at::Tensor empty_with_format(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                             std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                             std::optional<bool> pin_memory, std::int64_t acl_format,
                             std::optional<std::int64_t> base_addr_aligned_kb) {
  const Format format = checked_format("empty_with_format", acl_format);
  TORCH_CHECK_NOT_IMPLEMENTED(!base_addr_aligned_kb,
                              "empty_with_format: base_addr_aligned_kb is not implemented");
  const bool meta = device && device->is_meta();
  at::Tensor tensor =
      at::empty(size, dtype, layout, meta ? *device : resolve(device), pin_memory, std::nullopt);
  // Under FakeTensorMode the storage is a meta one, whatever the device.
  if (tensor.storage().device_type() == kNpu) set_format(tensor, fitted(format, tensor.dim()));
  return tensor;
}

/// Whether a chip copies the tiles of `self` as they lie, as it does for whole matrices or for a
/// run of rows. It takes any other view through the base format.
bool is_copied_in_tiles(const at::Tensor& self) {
  if (self.dim() < 2 || !self.is_contiguous()) return false;
  if (!self.is_view() || self.strides() == self._base().strides()) return true;
  const c10::IntArrayRef base = self._base().sizes();
  return is_nz(format_of(self)) && base.size() >= 2 &&
         self.sizes().slice(self.dim() - 2) == base.slice(base.size() - 2);
}

at::Tensor clone_with_format(const at::Tensor& self,
                             std::optional<c10::MemoryFormat> memory_format) {
  at::Tensor copy = at::native::clone(self, without_channels_last(memory_format));
  const Format format = format_of(self);
  if (!is_base(format) && is_copied_in_tiles(self)) set_format(copy, format);
  return copy;
}

const Entries kEntries{
    {.name = "npu::get_npu_format", .tuned = false},
    {.name = "npu::npu_format_cast", .tuned = false},
    {.name = "npu::npu_format_cast_", .tuned = false, .autograd = true},
    {.name = "npu::empty_with_format", .tuned = false, .lacks = "base_addr_aligned_kb"},
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("clone", TORCH_FN(clone_with_format)); }

TORCH_LIBRARY_FRAGMENT(npu, m) {
  const auto any_device = [](auto kernel) {
    return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel);
  };
  m.def("get_npu_format(Tensor self) -> int", TORCH_FN(get_npu_format));
  m.def(
      "npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, "
      "int? input_dtype=None) -> Tensor",
      any_device(TORCH_FN(format_cast)));
  m.impl("npu_format_cast", c10::DispatchKey::Autograd,
         TORCH_FN(format_cast_with_gradient<std::int64_t>));
  m.def(
      "npu_format_cast.Tensor(Tensor self, Tensor dst, *, int? customize_dtype=None, "
      "int? input_dtype=None) -> Tensor",
      any_device(TORCH_FN(format_cast_like)));
  m.impl("npu_format_cast.Tensor", c10::DispatchKey::Autograd,
         TORCH_FN(format_cast_with_gradient<const at::Tensor&>));
  m.def(
      "npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, *, int? customize_dtype=None, "
      "int? input_dtype=None) -> Tensor(a!)",
      TORCH_FN(format_cast_in_place));
  m.def(
      "npu_format_cast_(Tensor(a!) self, Tensor src, *, int? customize_dtype=None, "
      "int? input_dtype=None) -> Tensor(a!)",
      TORCH_FN(format_cast_into));
  m.def(
      "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, "
      "Device? device=None, bool? pin_memory=None, int acl_format=2, "
      "int? base_addr_aligned_kb=None) -> Tensor",
      any_device(TORCH_FN(empty_with_format)));
}

}  // namespace foothill::npu::format_ops
