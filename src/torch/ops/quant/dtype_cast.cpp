// npu_dtype_cast: Tensor.to, and the types for which PyTorch has no cast.

#include <ATen/ops/real.h>

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::dtype_cast_ops {
namespace {

/// Whether PyTorch sees such elements only as bytes.
bool is_opaque(const ElementType& type) {
  return type.carrier == at::kByte && type.code != Code::kUInt8;
}

bool can_be_cast(c10::ScalarType dtype) {
  const bool is_sub_byte = dtype >= c10::ScalarType::UInt1 && dtype <= c10::ScalarType::Int7;
  return !is_sub_byte && !c10::isQIntType(dtype) && !c10::isBitsType(dtype);
}

ElementType checked_type(const Call& call, const char* name, std::int64_t dtype) {
  const auto type = element_type(dtype);
  if (!type || !can_be_cast(type->carrier)) {
    call.fail(name, " must be a type of the chip, but got ",
              type ? c10::str(type->name) : c10::str(dtype));
  }
  if (type->code && (!is_integer(*type->code) || is_opaque(*type))) {
    call.require_chip(Chips::kOnly950, type->name);
  }
  return *type;
}

ElementType source_type(const Call& call, const Tensor& self) {
  const auto own = static_cast<std::int64_t>(self.scalar_type());
  const char* name = call.given("input_dtype") ? "input_dtype" : "self";
  return checked_type(call, name, call.integer_or("input_dtype", own));
}

/// The kernels' float types are read and written as they are, and the others through float32.
c10::ScalarType working_type(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? dtype : at::kFloat;
}

Tensor from_codes(const Call& call, const Tensor& self, Code code, c10::ScalarType dtype) {
  c10::SymDimVector shape(self.sym_sizes());
  if (traits(code).bits == 4) {
    call.check_rank("a self of four-bit floats", self, 1, kMaxRank);
    shape.back() *= 2;
  }
  Tensor out = call.empty(shape, dtype);
  if (!call.has_values()) return out;
  const Tensor dense = self.view(at::kByte).contiguous();
  dequantize({dense.const_data_ptr(), code, 1, out.numel()}, {}, mutable_rows_of(out, out.numel()),
             kernel_context());
  return out;
}

Tensor to_codes(const Call& call, const Tensor& self, Code code) {
  // A cast packs int4 like the four-bit floats, two in a uint8.
  Tensor out = new_codes(call, self, code == Code::kInt4 ? Code::kE2M1 : code);
  if (!call.has_values()) return out;
  const Tensor values = self.to(working_type(self.scalar_type())).flatten();
  encode_into(out, values, code, Rounding::kOverflowing);
  return out;
}

Results forward(const Call& call) {
  const Tensor self = call.tensor("self");
  const ElementType to = checked_type(call, "dtype", call.integer("dtype"));
  const ElementType from = source_type(call, self);
  const bool bytes = self.element_size() == 1 && c10::elementSize(from.carrier) == 1;
  call.require(bytes || from.carrier == self.scalar_type(), "self is ",
               dtype_name(self.scalar_type()), ", which cannot hold input_dtype ", from.name);
  call.implemented(from.code != Code::kInt4, "input_dtype int4");
  call.require(to.code != Code::kInt4 || from.code == Code::kInt32,
               "only int32 can be cast to int4, but got ", from.name);
  call.require(!is_opaque(to) || !self.is_complex(), from.name, " cannot be cast to ", to.name);

  Tensor values = self;
  if (is_opaque(from)) {
    values = from_codes(call, self, *from.code, working_type(to.carrier));
  } else if (from.carrier != self.scalar_type()) {
    values = self.view(from.carrier);
  }
  if (is_opaque(to)) return {to_codes(call, values, *to.code)};
  // It names the device, since a plain cast to float64 gives float32.
  return {values.to(self.device(), to.carrier, /*non_blocking=*/false, /*copy=*/!is_opaque(from),
                    at::MemoryFormat::Contiguous)};
}

void prepare_backward(const Call& call, const Results& /*results*/, BackwardCall& backward) {
  const Tensor self = call.tensor("self");
  backward.set("dtype", self.scalar_type());
  if (source_type(call, self).carrier == self.scalar_type()) return;
  backward.refuse("there is no gradient unless input_dtype is that of self");
}

Results backward(const Call& call) {
  const Tensor grad = call.tensor("grad");
  const bool to_real = grad.is_complex() && !c10::isComplexType(call["dtype"].toScalarType());
  return invoke("npu_dtype_cast", {to_real ? at::real(grad) : grad, call["dtype"]});
}

const Operators kOperators{
    {.schema = "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
     .run = forward,
     .gradient = Backward{.op = "foothill::dtype_cast_backward",
                          .inputs = "self",
                          .bind = "grad=grad",
                          .setup = prepare_backward,
                          .twice = true},
     .limits = "casts from int4",
     .notes = "An int32 tensor can be cast to int4, two in a uint8. That cast saturates, and one "
              "to HiFloat8 overflows to infinity from 40960 up. Both are Foothill's choice."},
    {.schema = "foothill::dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor",
     .run = backward,
     .gradient = Autodiff{},
     .decomposed = true},
    {.schema = "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
     .run =
         [](const Call& call) { return invoke("npu_dtype_cast", {call["self"], call["dtype"]}); },
     .gradient = Autodiff{},
     .decomposed = true,
     .limits = "casts from int4"},
};

}  // namespace
}  // namespace foothill::npu::dtype_cast_ops
