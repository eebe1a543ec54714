// npu_dtype_cast: Tensor.to, and the types for which PyTorch has no cast.

#include <ATen/ops/real.h>
#include <torch/library.h>

#include "kernels/quantize/quantize.h"
#include "torch/device/hazards/hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/no_derivative.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::dtype_cast_ops {
namespace {

/// Whether PyTorch sees such elements only as bytes.
bool is_foreign(const ElementType& type) {
  return type.carrier == at::kByte && type.code != Code::kUInt8;
}

ElementType checked_type(const Call& check, const char* argument, std::int64_t dtype) {
  const auto type = element_type(dtype);
  TORCH_CHECK(type && !c10::isQIntType(type->carrier) && !c10::isBitsType(type->carrier),
              check.op(), ": ", argument, " must be a type of the chip, but got ",
              type ? c10::str(type->name) : c10::str(dtype));
  if (type->code && (!is_integer(*type->code) || is_foreign(*type)))
    check.require_chip(Chips::kOnly950, type->name);
  return *type;
}

/// The kernels' float types are read and written as they are, and the others through float32.
c10::ScalarType working_type(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? dtype : at::kFloat;
}

at::Tensor decoded(const at::Tensor& self, Code code, c10::ScalarType dtype) {
  c10::SymDimVector shape(self.sym_sizes());
  if (traits(code).bits == 4) shape.back() *= 2;
  at::Tensor out = new_output(shape, dtype, self);
  if (self.is_meta()) return out;
  const at::Tensor dense = self.view(at::kByte).contiguous();
  dequantize({dense.const_data_ptr(), code, 1, out.numel()}, {}, mutable_rows_of(out, out.numel()),
             kernel_context());
  return out;
}

at::Tensor to_codes(const Call& check, const at::Tensor& self, Code code) {
  c10::SymDimVector shape(self.sym_sizes());
  if (traits(code).bits == 4) {
    TORCH_CHECK(self.dim() > 0 && shape.back() % 2 == 0, check.op(), ": The last dim input shape ",
                "must be divisible by 2 for ", element_type(code).name, ", but got shape ",
                self.sym_sizes());
    shape.back() /= 2;
  }
  at::Tensor out = new_output(shape, at::kByte, self);
  if (self.is_meta()) return out;
  const at::Tensor values = self.to(working_type(self.scalar_type())).flatten();
  encode_into(out, values, code, Rounding::kOverflowing);
  return out;
}

/// Names the device, since a plain cast to float64 gives float32.
at::Tensor true_cast(const at::Tensor& self, c10::ScalarType dtype, bool copy) {
  return self.to(self.device(), dtype, /*non_blocking=*/false, copy, at::MemoryFormat::Contiguous);
}

at::Tensor dtype_cast(const at::Tensor& self, std::int64_t dtype,
                      std::optional<std::int64_t> input_dtype) {
  const CompositeScope scope("npu_dtype_cast");
  const Call check("npu_dtype_cast", "self", self);
  const auto own = static_cast<std::int64_t>(self.scalar_type());
  const ElementType to = checked_type(check, "dtype", dtype);
  const ElementType from =
      checked_type(check, input_dtype ? "input_dtype" : "self", input_dtype.value_or(own));
  const bool bytes = self.element_size() == 1 && c10::elementSize(from.carrier) == 1;
  check.require(bytes || from.carrier == self.scalar_type(), "self is ",
                dtype_name(self.scalar_type()), ", which cannot hold input_dtype ", from.name);
  check.implemented(from.code != Code::kInt4, "input_dtype int4");
  check.require(to.code != Code::kInt4 || from.code == Code::kInt32,
                "only int32 can be cast to int4, but got ", from.name);
  check.require(!is_foreign(to) || !self.is_complex(), from.name, " cannot be cast to ", to.name);

  at::Tensor values = self;
  if (is_foreign(from)) {
    if (traits(*from.code).bits == 4) check.check_rank("a self of four-bit floats", self, 1, 8);
    values = decoded(self, *from.code, working_type(to.carrier));
  } else if (from.carrier != self.scalar_type()) {
    values = self.view(from.carrier);
  }
  if (is_foreign(to)) return to_codes(check, values, *to.code);
  return true_cast(values, to.carrier, /*copy=*/!is_foreign(from));
}

const auto& cast_operator() {
  static const auto op = typed_operator<decltype(dtype_cast)>("npu::npu_dtype_cast");
  return op;
}

at::Tensor dtype_cast_with_gradient(const at::Tensor& self, std::int64_t dtype,
                                    std::optional<std::int64_t> input_dtype) {
  constexpr const char* kOp = "npu_dtype_cast";
  at::Tensor out = call_below_autograd(cast_operator(), self, dtype, input_dtype);
  if (!wants_gradient(kOp, self)) return out;
  const auto own = static_cast<std::int64_t>(self.scalar_type());
  const auto from = element_type(input_dtype.value_or(own));
  if (!from || from->carrier != self.scalar_type()) {
    refuse_gradient(c10::str(kOp, ": there is no gradient unless input_dtype is that of self"),
                    {out}, {self});
    return out;
  }
  const auto backward = [own, to_real = out.is_complex() && !self.is_complex()](
                            const at::Tensor& gradient, const Tensors& /*saved*/) {
    return Tensors{
        cast_operator().call(to_real ? at::real(gradient) : gradient, own, std::nullopt)};
  };
  attach_gradient(kOp, out, {self}, {}, backward, std::vector<c10::IValue>{own, dtype},
                  Differentiable::kAgain);
  return out;
}

at::Tensor scalar_type_cast(const at::Tensor& self, c10::ScalarType dtype) {
  const Call check("_npu_dtype_cast", "self", self);
  checked_type(check, "dtype", static_cast<std::int64_t>(dtype));
  return cast_operator().call(self, static_cast<std::int64_t>(dtype), std::nullopt);
}

const Entries kEntries{
    {.name = "npu::npu_dtype_cast", .tuned = false, .limits = "casts from int4"},
    {.name = "npu::_npu_dtype_cast", .tuned = false, .limits = "casts from int4", .autograd = true},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
        on_any_device(TORCH_FN(dtype_cast)));
  m.impl("npu_dtype_cast", c10::DispatchKey::Autograd, TORCH_FN(dtype_cast_with_gradient));
  m.def("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor", TORCH_FN(scalar_type_cast));
}

}  // namespace foothill::npu::dtype_cast_ops
