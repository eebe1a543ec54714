// SwiGLU and the GELUs.

#include <ATen/ExpandUtils.h>
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <string_view>

#include "kernels/rowwise/activation.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::activations {
namespace {

using at::Tensor;

constexpr std::int64_t kMostDimensions = 8;

void check_floats(const Checks& check, const char* argument, const Tensor& tensor) {
  check.needed(argument, tensor);
  check.tensor(argument, tensor, {at::kHalf, at::kBFloat16, at::kFloat});
  check.rank(argument, tensor, 0, kMostDimensions);
}

/// The shape of SwiGLU's result.
c10::SymDimVector checked_half_shape(const Checks& check, const Tensor& self, std::int64_t dim) {
  check_floats(check, "self", self);
  check.rank("self", self, 1, kMostDimensions);
  check.not_empty("self", self);
  TORCH_CHECK_INDEX(dim >= -self.dim() && dim < self.dim(), check.op(), ": dim must be from ",
                    -self.dim(), " to ", self.dim() - 1, ", but got ", dim);
  c10::SymDimVector shape(self.sym_sizes());
  c10::SymInt& size = shape[c10::maybe_wrap_dim(dim, self.dim())];
  TORCH_CHECK(size % 2 == 0, check.op(), ": self must have an even size along dim ", dim,
              ", but got shape ", self.sym_sizes());
  size /= 2;
  return shape;
}

/// A dense tensor as rows whose halves are its halves along `dim`.
Matrix halved_rows(const Tensor& dense, std::int64_t dim) {
  const c10::IntArrayRef inner = dense.sizes().slice(c10::maybe_wrap_dim(dim, dense.dim()));
  return rows_of(dense, c10::multiply_integers(inner));
}

Tensor npu_swiglu(const Tensor& self, std::int64_t dim) {
  const Checks check("npu_swiglu", "self", self);
  Tensor out = new_output(checked_half_shape(check, self, dim), self.scalar_type(), self);
  if (self.is_meta()) return out;
  swiglu(halved_rows(self.contiguous(), dim), output_data(out), kernel_context());
  return out;
}

Tensor npu_swiglu_backward(const Tensor& grad_output, const Tensor& self, std::int64_t dim) {
  const Checks check("npu_swiglu_backward", "grad_output", grad_output);
  const c10::SymDimVector shape = checked_half_shape(check, self, dim);
  check.tensor("grad_output, like self,", grad_output, {self.scalar_type()});
  check.shape("grad_output", grad_output, {shape});
  Tensor dx = new_output(self.sym_sizes(), self.scalar_type(), self);
  if (self.is_meta()) return dx;
  swiglu_backward(halved_rows(self.contiguous(), dim), grad_output.contiguous().const_data_ptr(),
                  output_data(dx), kernel_context());
  return dx;
}

Tensor curve_of(const Checks& check, ActivationKind curve, const Tensor& self) {
  check_floats(check, "self", self);
  Tensor out = new_output(self.sym_sizes(), self.scalar_type(), self);
  if (self.is_meta() || self.numel() == 0) return out;
  activate(curve, rows_of(self.contiguous(), self.numel()), output_data(out), kernel_context());
  return out;
}

/// The tensors have one shape and dtype.
Tensor gradient_of(ActivationKind curve, const Tensor& dy, const Tensor& self) {
  Tensor dx = new_output(self.sym_sizes(), self.scalar_type(), self);
  if (self.is_meta() || self.numel() == 0) return dx;
  activate_backward(curve, rows_of(self.contiguous(), self.numel()),
                    dy.contiguous().const_data_ptr(), output_data(dx), kernel_context());
  return dx;
}

ActivationKind checked_gelu(const Checks& check, std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh", check.op(),
              ": approximate argument must be either none or tanh, but got '", approximate, "'");
  return approximate == "none" ? ActivationKind::kGeluErf : ActivationKind::kGeluTanh;
}

Tensor npu_gelu(const Tensor& self, std::string_view approximate) {
  const Checks check("npu_gelu", "self", self);
  return curve_of(check, checked_gelu(check, approximate), self);
}

Tensor npu_gelu_backward(const Tensor& grad_output, const Tensor& self,
                         std::string_view approximate) {
  const Checks check("npu_gelu_backward", "grad_output", grad_output);
  const ActivationKind curve = checked_gelu(check, approximate);
  check_floats(check, "grad_output", grad_output);
  check_floats(check, "self", self);
  const c10::SymDimVector shape =
      at::infer_size_symdimvector(grad_output.sym_sizes(), self.sym_sizes());
  const c10::ScalarType dtype = c10::promoteTypes(grad_output.scalar_type(), self.scalar_type());
  if (self.is_meta()) return new_output(shape, dtype, self);
  const at::AutoDispatchBelowADInplaceOrView below;
  return gradient_of(curve, grad_output.to(dtype).expand_symint(shape),
                     self.to(dtype).expand_symint(shape));
}

Tensor npu_fast_gelu(const Tensor& self) {
  return curve_of(Checks("npu_fast_gelu", "self", self), ActivationKind::kFastGelu, self);
}

Tensor npu_fast_gelu_backward(const Tensor& grad, const Tensor& self) {
  const Checks check("npu_fast_gelu_backward", "grad", grad);
  check_floats(check, "self", self);
  check.tensor("grad, like self,", grad, {self.scalar_type()});
  check.shape("grad, like self,", grad, {self.sym_sizes()});
  return gradient_of(ActivationKind::kFastGelu, grad, self);
}

Tensor swiglu_with_gradient(const Tensor& self, std::int64_t dim) {
  static const auto forward = typed_operator<decltype(npu_swiglu)>("npu::npu_swiglu");
  static const auto backward =
      typed_operator<decltype(npu_swiglu_backward)>("npu::npu_swiglu_backward");
  Tensor out = call_below_autograd(forward, self, dim);
  if (!wants_gradient("npu_swiglu", self)) return out;
  attach_gradient(
      "npu_swiglu", out, {self}, {self},
      [dim](const Tensor& dy, const Tensors& saved) {
        return Tensors{backward.call(dy, saved[0], dim)};
      },
      std::vector<c10::IValue>{dim});
  return out;
}

Tensor gelu_with_gradient(const Tensor& self, std::string_view approximate) {
  static const auto forward = typed_operator<decltype(npu_gelu)>("npu::npu_gelu");
  static const auto backward =
      typed_operator<decltype(npu_gelu_backward)>("npu::npu_gelu_backward");
  Tensor out = call_below_autograd(forward, self, approximate);
  if (!wants_gradient("npu_gelu", self)) return out;
  attach_gradient(
      "npu_gelu", out, {self}, {self},
      [form = std::string(approximate)](const Tensor& dy, const Tensors& saved) {
        return Tensors{backward.call(dy, saved[0], form)};
      },
      std::vector<c10::IValue>{approximate});
  return out;
}

Tensor fast_gelu_with_gradient(const Tensor& self) {
  static const auto forward = typed_operator<decltype(npu_fast_gelu)>("npu::npu_fast_gelu");
  static const auto backward =
      typed_operator<decltype(npu_fast_gelu_backward)>("npu::npu_fast_gelu_backward");
  Tensor out = call_below_autograd(forward, self);
  if (!wants_gradient("npu_fast_gelu", self)) return out;
  attach_gradient(
      "npu_fast_gelu", out, {self}, {self},
      [](const Tensor& dy, const Tensors& saved) { return Tensors{backward.call(dy, saved[0])}; },
      kNothingCaptured);
  return out;
}

Tensor fast_gelu(const Tensor& self) {
  static const auto op = typed_operator<decltype(npu_fast_gelu)>("npu::npu_fast_gelu");
  return op.call(self);
}

const Entries kEntries{
    {.name = "npu::npu_swiglu"},
    {.name = "npu::npu_swiglu_backward"},
    {.name = "npu::npu_gelu"},
    {.name = "npu::npu_gelu_backward"},
    {.name = "npu::npu_fast_gelu"},
    {.name = "npu::npu_fast_gelu_backward"},
    {.name = "npu::fast_gelu", .autograd = true},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("npu_swiglu(Tensor self, int dim=-1) -> Tensor", on_any_device(TORCH_FN(npu_swiglu)));
  m.impl("npu_swiglu", c10::DispatchKey::Autograd, TORCH_FN(swiglu_with_gradient));
  m.def("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
        on_any_device(TORCH_FN(npu_swiglu_backward)));
  m.def("npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
        on_any_device(TORCH_FN(npu_gelu)));
  m.impl("npu_gelu", c10::DispatchKey::Autograd, TORCH_FN(gelu_with_gradient));
  m.def("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
        on_any_device(TORCH_FN(npu_gelu_backward)));
  m.def("npu_fast_gelu(Tensor self) -> Tensor", on_any_device(TORCH_FN(npu_fast_gelu)));
  m.impl("npu_fast_gelu", c10::DispatchKey::Autograd, TORCH_FN(fast_gelu_with_gradient));
  m.def("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
        on_any_device(TORCH_FN(npu_fast_gelu_backward)));
  m.def("fast_gelu(Tensor self) -> Tensor", TORCH_FN(fast_gelu));
}

}  // namespace foothill::npu::activations
