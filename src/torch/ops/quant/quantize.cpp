// Quantising and dequantising with scales that the caller gives.

#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "chip/chip.h"
#include "kernels/quantize/quantize.h"
#include "support/parallel.h"
#include "torch/device/memory/format.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::static_quant_ops {
namespace {

constexpr std::int64_t kMostDimensions = 8;

constexpr std::int64_t number(c10::ScalarType dtype) { return static_cast<std::int64_t>(dtype); }

Code code_when_dividing(const Call& check, std::int64_t dtype) {
  using enum Code;
  if (dtype == number(at::kQInt8)) return kInt8;
  if (dtype == number(at::kQUInt8)) return kUInt8;
  if (dtype == number(at::kQInt32)) return kInt32;
  const auto type = element_type(dtype);
  TORCH_CHECK(type && type->code && traits(*type->code).bits >= 8 && type->code != kE8M0,
              check.op(), ": Param (dtype) must be Int8, UInt8, Int32, HiFloat8, Float8_e4m3fn, ",
              "Float8_e5m2 when div_mode is True, but got ",
              type ? c10::str(type->name) : c10::str(dtype));
  if (!is_integer(*type->code)) check.require_chip(Chips::kOnly950, type->name);
  return *type->code;
}

Code code_when_multiplying(const Call& check, std::int64_t dtype) {
  using enum Code;
  if (dtype == number(at::kQInt8)) return kInt8;
  const auto type = element_type(dtype);
  if (type && type->code == kInt32) return kInt4;
  return checked_code(check, "dtype, when div_mode is False,", dtype,
                      {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8});
}

void check_factor_dtypes(const Call& check, const at::Tensor& self, const at::Tensor& scales,
                         const at::Tensor& zero_points, bool div_mode) {
  if (div_mode) {
    check.check_tensor("scales", scales, {at::kFloat, at::kBFloat16});
    check.check_tensor("zero_points", zero_points, {at::kChar, at::kByte, at::kInt, at::kBFloat16});
    return;
  }
  check.check_tensor("scales", scales, {at::kFloat, at::kHalf, at::kBFloat16});
  // The FP8 recipes pass float32 scales with any input, and upstream's NZ test passes float16.
  const bool exempt = is_nz(format_of(self)) ||
                      (scales.scalar_type() == at::kFloat && current_chip().has_small_floats());
  if (!exempt) check.check_tensor("scales, like self,", scales, {self.scalar_type()});
  check.check_tensor("zero_points, like scales,", zero_points, {scales.scalar_type()});
}

/// A vector along `axis`, or one value: in one dimension, or in as many as `self` has.
void check_factor_shape(const Call& check, const char* argument, const at::Tensor& factors,
                        const at::Tensor& self, std::int64_t axis) {
  if (!factors.defined() || factors.sym_numel() == 1) return;
  c10::SymDimVector spread(self.dim(), 1);
  spread[axis] = self.sym_size(axis);
  check.check_shape(argument, factors, {{self.sym_size(axis)}, {1}, spread});
}

void check_nz_input(const Call& check, const at::Tensor& self, const at::Tensor& zero_points,
                    Code code) {
  check.require(code == Code::kInt4 && !zero_points.defined(),
                "an NZ input needs dtype quint4x2, div_mode False and no zero_points");
  check.check_tensor("an NZ input", self, {at::kFloat});
  check.require(self.dim() == 3 && self.sym_size(1) % 256 == 0, "an NZ input must be ",
                "(e, k, n) with k a multiple of 256, but got shape ", self.sym_sizes());
}

/// Values for a matrix whose columns, or else whose rows, lie along their axis.
Grid grid_of(const std::vector<float>& values, bool along_columns) {
  if (values.size() <= 1) return Grid::shared(values.empty() ? nullptr : values.data());
  return along_columns ? Grid::per_column(values.data()) : Grid::per_row(values.data());
}

at::Tensor npu_quantize(const at::Tensor& self, const at::Tensor& scales,
                        const std::optional<at::Tensor>& maybe_zero_points, std::int64_t dtype,
                        std::int64_t axis, bool div_mode) {
  const Call check("npu_quantize", "self", self);
  const at::Tensor& zero_points = or_undefined(maybe_zero_points);
  check.check_needed("scales", scales);
  const Code code =
      div_mode ? code_when_dividing(check, dtype) : code_when_multiplying(check, dtype);
  check.check_tensor("self", self, {at::kFloat, at::kHalf, at::kBFloat16});
  check.check_rank("self", self, 1, kMostDimensions);
  check_factor_dtypes(check, self, scales, zero_points, div_mode);
  const bool nz = is_nz(format_of(self));
  if (nz) check_nz_input(check, self, zero_points, code);

  const bool per_tensor =
      scales.sym_numel() == 1 && (!zero_points.defined() || zero_points.sym_numel() == 1);
  if (!div_mode) {
    check.require(axis >= -2, "axis must be at least -2 when div_mode is False, ", "but got ",
                  axis);
    // 1 is the default, which says nothing of what was meant.
    if (!per_tensor && axis >= 0 && axis != 1 && axis != self.dim() - 1 && !self.is_meta()) {
      report_ignored(check.op(), "axis", "when div_mode is False, and takes the last dimension");
    }
    axis = std::min<std::int64_t>(axis, -1);
  } else if (per_tensor && self.dim() == 1 && axis == 1) {
    axis = 0;  // The default, which one scale does not need.
  }
  check.require(axis >= -self.dim() && axis < self.dim(), "axis must be a dimension ",
                "of self, whose shape is ", self.sym_sizes(), ", but got ", axis);
  if (axis < 0) axis += self.dim();
  at::Tensor out = new_codes(check, self, code);
  if (self.sym_numel() == 0) return out;
  check_factor_shape(check, "scales", scales, self, axis);
  check_factor_shape(check, "zero_points", zero_points, self, axis);
  if (!div_mode) check.check_shape("zero_points, like scales,", zero_points, {scales.sym_sizes()});
  if (self.is_meta()) return out;

  const at::Tensor dense = self.contiguous();
  const std::int64_t length = self.size(axis);
  const std::int64_t inner = c10::multiply_integers(self.sizes().slice(axis + 1));
  const bool along_columns = per_tensor || inner == 1;
  const Matrix x = rows_of(dense, per_tensor ? self.numel() : along_columns ? length : inner);
  const MutableCodes y{output_data(out), code, x.rows, x.columns};
  const std::vector<float> scale = floats_of(scales);
  const std::vector<float> offset = floats_of(zero_points);
  const Quantization how{grid_of(scale, along_columns), grid_of(offset, along_columns), div_mode};
  const std::int64_t height = along_columns ? x.rows : length;
  for_each_job(kernel_context(), x.rows / height,
               kQuantizeCycles * static_cast<double>(height * x.columns),
               [&](std::int64_t i, const Context& where) {
                 quantize({x.block(i * height, 0, height, x.columns)}, how,
                          y.band(i * height, height), where);
               });
  if (nz) set_format(out, Format::kFractalNz);
  return out;
}

Code checked_source_code(const Call& check, const at::Tensor& x,
                         std::optional<std::int64_t> src_dtype) {
  const c10::ScalarType dtype = x.scalar_type();
  const std::optional<Code> code = dtype == at::kInt    ? Code::kInt4
                                   : dtype == at::kByte ? Code::kHiFloat8
                                                        : element_type(dtype).code;
  check.require(dtype == at::kInt || (code && traits(*code).bits == 8 && code != Code::kE8M0),
                "Input x must be int8, int32, hifloat8, float8_e5m2 or float8_e4m3fn, ", "but got ",
                dtype_name(dtype));
  if (!is_integer(*code)) check.require_chip(Chips::kOnly950, element_type(*code).name);
  if (src_dtype) {
    checked_code(check, "The datatype of x must match src_dtype: src_dtype", *src_dtype, {*code});
  }
  return *code;
}

at::Tensor npu_anti_quant(const at::Tensor& x, const at::Tensor& scale,
                          const std::optional<at::Tensor>& maybe_offset,
                          std::optional<std::int64_t> dst_dtype,
                          std::optional<std::int64_t> src_dtype) {
  const Call check("npu_anti_quant", "x", x);
  const at::Tensor& offset = or_undefined(maybe_offset);
  check.check_needed("scale", scale);
  const Code code = checked_source_code(check, x, src_dtype);
  const std::int64_t wanted = dst_dtype.value_or(number(at::kHalf));
  check.require(element_type(wanted).has_value(),
                "Input dst_type must be valid, but got UNKNOWN_SCALAR (", wanted, ")");
  const auto dtype = checked_dtype(check, "dst_dtype", wanted, {at::kHalf, at::kBFloat16});
  check.check_rank("x", x, code == Code::kInt4 ? 1 : 0, kMostDimensions);
  check.check_tensor("scale", scale, {at::kFloat, at::kBFloat16});
  if (!is_integer(code)) check.check_tensor("the scale of a small float", scale, {at::kFloat});
  check.check_tensor("offset, like scale,", offset, {scale.scalar_type()});

  c10::SymDimVector shape(x.sym_sizes());
  if (code == Code::kInt4) shape.back() *= 8;
  check.check_shape("scale", scale, {{shape.empty() ? 1 : shape.back()}, {1}});
  check.check_shape("offset, like scale,", offset, {scale.sym_sizes()});
  at::Tensor out = new_output(shape, dtype, x);
  if (x.is_meta()) return out;

  const at::Tensor dense = x.contiguous();
  const MutableMatrix y = mutable_rows_of(out, scale.numel() == 1 ? out.numel() : scale.numel());
  const std::vector<float> scales = floats_of(scale);
  const std::vector<float> offsets = floats_of(offset);
  dequantize({dense.const_data_ptr(), code, y.rows, y.columns},
             {grid_of(scales, true), grid_of(offsets, true)}, y, kernel_context());
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_quantize"},
    {.name = "npu::npu_anti_quant"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
      "bool div_mode=True) -> Tensor",
      on_any_device(TORCH_FN(npu_quantize)));
  m.def(
      "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
      "int? src_dtype=None) -> Tensor",
      on_any_device(TORCH_FN(npu_anti_quant)));
}

}  // namespace foothill::npu::static_quant_ops
