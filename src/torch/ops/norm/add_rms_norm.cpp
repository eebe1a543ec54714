// RMSNorm, alone and fused with the residual sum before it and a cast or quantisation after it.

#include "kernels/rowwise/rms_norm.h"

#include <torch/library.h>

#include <array>
#include <cstring>
#include <tuple>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "kernels/table.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::rms_norm_ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

constexpr std::int64_t kMostDimensions = 8;

/// Gamma's shape says which of the last dimensions are normalised.
void check_gamma_shape(const Call& check, const Tensor& x, const Tensor& gamma) {
  check.require(gamma.dim() <= x.dim(), "The gamma shape should not be bigger than ",
                "self shape, but got ", gamma.sym_sizes(), " and ", x.sym_sizes());
  check.check_rank("gamma", gamma, 1, x.dim());
  check.check_shape("gamma", gamma, {x.sym_sizes().slice(x.dim() - gamma.dim())});
}

void check_norm(const Call& check, const Tensor& self, const Tensor& gamma) {
  check.check_needed("gamma", gamma);
  check.check_tensor("self", self, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_rank("self", self, 1, kMostDimensions);
  check.check_tensor("gamma", gamma);
  if (gamma.scalar_type() != at::kFloat) {
    check.check_tensor("gamma, unless it is float32,", gamma, {self.scalar_type()});
  }
  check_gamma_shape(check, self, gamma);
}

void check_added_norm(const Call& check, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                      bool allow_float32) {
  check.check_needed("x2", x2);
  check.check_needed("gamma", gamma);
  if (allow_float32) {
    check.check_tensor("x1", x1, {at::kHalf, at::kBFloat16, at::kFloat});
  } else {
    check.check_tensor("x1", x1, {at::kHalf, at::kBFloat16});
  }
  check.check_rank("x1", x1, 1, kMostDimensions);
  check.check_tensor("x2, like x1,", x2, {x1.scalar_type()});
  check.require(x1.sym_sizes().equals(x2.sym_sizes()), "The shape of x1 and x2 must ",
                "be the same, but got ", x1.sym_sizes(), " and ", x2.sym_sizes());
  check.check_tensor("gamma, like x1,", gamma, {x1.scalar_type()});
  check_gamma_shape(check, x1, gamma);
}

/// An optional vector with gamma's shape and one of the dtypes.
Tensor checked_like_gamma(const Call& check, const char* argument, const Tensor& tensor,
                          const Tensor& gamma, std::initializer_list<c10::ScalarType> dtypes) {
  check.check_tensor(argument, tensor, dtypes);
  check.check_shape(argument, tensor, {gamma.sym_sizes()});
  return tensor;
}

c10::SymDimVector rstd_shape(const Tensor& x, const Tensor& gamma) {
  c10::SymDimVector shape(x.sym_sizes());
  std::fill(shape.end() - gamma.dim(), shape.end(), 1);
  return shape;
}

Tensor new_like(const Tensor& x) { return new_output(x.sym_sizes(), x.scalar_type(), x); }

/// A norm's arguments as the kernel wants them, and the dense tensors that it points into.
class DenseNorm {
 public:
  DenseNorm(const Tensor& x, const Tensor& gamma, double epsilon)
      : x_(x.contiguous()),
        gamma_(gamma.contiguous()),
        norm_{rows_of(x_, gamma.numel()),
              {gamma_.const_data_ptr(), kernel_dtype(gamma.scalar_type())},
              epsilon} {}

  DenseNorm& adding(const Tensor& residual, const Tensor& sum) {
    residual_ = residual.contiguous();
    norm_.residual = residual_.const_data_ptr();
    norm_.sum = output_data(sum);
    return *this;
  }

  DenseNorm& recording(const Tensor& rstd) {
    norm_.rstd = output_data<float>(rstd);
    return *this;
  }

  void write(const Tensor& y) const { rms_norm(norm_, output_data(y), kernel_context()); }
  void hand_over(const NormBands& how) const { rms_norm_bands(norm_, how, kernel_context()); }

 private:
  Tensor x_;
  Tensor gamma_;
  Tensor residual_;
  RmsNorm norm_;
};

std::tuple<Tensor, Tensor> npu_rms_norm(const Tensor& self, const Tensor& gamma, double epsilon) {
  check_norm(Call("npu_rms_norm", "self", self), self, gamma);
  Tensor y = new_like(self);
  Tensor rstd = new_output(rstd_shape(self, gamma), at::kFloat, self);
  if (self.is_meta()) return {y, rstd};
  if (gamma.numel() == 0)
    rstd.fill_(std::numeric_limits<float>::quiet_NaN());  // A mean of nothing.
  DenseNorm(self, gamma, epsilon).recording(rstd).write(y);
  return {std::move(y), std::move(rstd)};
}

std::tuple<Tensor, Tensor> npu_rms_norm_backward(const Tensor& dy, const Tensor& self,
                                                 const Tensor& gamma, const Tensor& rstd) {
  const Call check("npu_rms_norm_backward", "self", self);
  check_norm(check, self, gamma);
  check.check_needed("dy", dy);
  check.check_needed("rstd", rstd);
  check.check_tensor("dy, like self,", dy, {self.scalar_type()});
  check.check_shape("dy, like self,", dy, {self.sym_sizes()});
  check.check_tensor("rstd", rstd, {at::kFloat});
  const c10::SymIntArrayRef rows = self.sym_sizes().slice(0, self.dim() - gamma.dim());
  check.check_shape("rstd", rstd, {rstd_shape(self, gamma), rows});
  Tensor dx = new_like(self);
  Tensor dgamma = new_output(gamma.sym_sizes(), at::kFloat, self);
  if (self.is_meta()) return {dx, dgamma};

  const std::array dense{self.contiguous(), dy.contiguous(), rstd.contiguous()};
  const std::vector<float> weights = floats_of(gamma);
  rms_norm_backward({.x = rows_of(dense[0], gamma.numel()),
                     .dy = dense[1].const_data_ptr(),
                     .gamma = weights.data(),
                     .rstd = dense[2].const_data_ptr<float>(),
                     .dx = output_data(dx),
                     .dgamma = output_data<float>(dgamma)},
                    kernel_context());
  return {dx, dgamma};
}

std::tuple<Tensor, Tensor> rms_norm_with_gradient(const Tensor& self, const Tensor& gamma,
                                                  double epsilon) {
  static const auto forward = typed_operator<decltype(npu_rms_norm)>("npu::npu_rms_norm");
  static const auto backward =
      typed_operator<decltype(npu_rms_norm_backward)>("npu::npu_rms_norm_backward");
  auto results = call_below_autograd(forward, self, gamma, epsilon);
  const bool for_self = wants_gradient("npu_rms_norm", self);
  if (!wants_gradient("npu_rms_norm", gamma) && !for_self) return results;
  const auto& [y, rstd] = results;
  const auto gradients = [](const Tensor& dy, const Tensors& saved) {
    const auto [dx, dgamma] = backward.call(dy, saved[0], saved[1], saved[2]);
    return Tensors{dx, dgamma};
  };
  attach_gradient("npu_rms_norm", y, {self, gamma}, {self, gamma, rstd}, gradients,
                  kNothingCaptured);
  return results;
}

std::tuple<Tensor, Tensor, Tensor> npu_add_rms_norm(const Tensor& x1, const Tensor& x2,
                                                    const Tensor& gamma, double epsilon) {
  const Call check("npu_add_rms_norm", "x1", x1);
  check_added_norm(check, x1, x2, gamma, /*allow_float32=*/true);
  check.check_not_empty("x1", x1);
  Tensor y = new_like(x1);
  Tensor rstd = new_output(rstd_shape(x1, gamma), at::kFloat, x1);
  Tensor sum = new_like(x1);
  if (!x1.is_meta()) DenseNorm(x1, gamma, epsilon).adding(x2, sum).recording(rstd).write(y);
  return {std::move(y), std::move(rstd), std::move(sum)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> npu_add_rms_norm_cast(const Tensor& x1, const Tensor& x2,
                                                                 const Tensor& gamma,
                                                                 double epsilon) {
  const Call check("npu_add_rms_norm_cast", "x1", x1);
  check_added_norm(check, x1, x2, gamma, /*allow_float32=*/false);
  check.check_not_empty("x1", x1);
  Tensor wide = new_output(x1.sym_sizes(), at::kFloat, x1);
  Tensor y = new_like(x1);
  Tensor rstd = new_output(rstd_shape(x1, gamma), at::kFloat, x1);
  Tensor sum = new_like(x1);
  if (x1.is_meta()) return {wide, y, rstd, sum};

  const KernelTable& table = kernel_table(kernel_context().isa);
  const std::array outputs{mutable_rows_of(wide, gamma.numel()), mutable_rows_of(y, gamma.numel())};
  const auto write_both = [&](std::int64_t row, const Matrix& band) {
    for (const MutableMatrix& out : outputs) {
      table.convert(band.data, band.dtype, out.at(row, 0), out.dtype, band.rows * band.columns);
    }
  };
  DenseNorm(x1, gamma, epsilon)
      .adding(x2, sum)
      .recording(rstd)
      .hand_over({.round_sum = true, .consume = write_both});
  return {wide, y, rstd, sum};
}

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

MutableCodes code_rows(const Tensor& y, Code code, const Tensor& x, const Tensor& gamma) {
  const std::int64_t columns = gamma.numel();
  return {output_data(y), code, x.numel() / columns, columns};
}

/// Fills what a chip leaves unwritten with the lowest integer or NaN. mark_unwritten() would cost
/// a tiny call too much.
int unwritten_byte(Code code) {
  if (code == Code::kInt4) return 0x88;
  return code == Code::kInt8 || code == Code::kHiFloat8 ? 0x80 : 0xFF;
}

/// One of the two outputs of npu_add_rms_norm_quant.
struct StaticBranch {
  std::vector<float> scales;
  std::vector<float> zero_points;
  MutableCodes out;
};

void check_static_factors(const Call& check, const Tensor& gamma, const Tensor& scales,
                          const Tensor& zero_points) {
  check.check_needed("scales1", scales);
  const c10::ScalarType own = gamma.scalar_type();
  if (is_chip(Generation::k950)) {
    checked_like_gamma(check, "scales1", scales, gamma, {at::kFloat, own});
    checked_like_gamma(check, "zero_points1", zero_points, gamma, {at::kInt, at::kFloat, own});
    return;
  }
  const bool half = own == at::kHalf;
  checked_like_gamma(check, half ? "scales1, beside float16," : "scales1, beside bfloat16,", scales,
                     gamma, {half ? at::kFloat : own});
  checked_like_gamma(check,
                     half ? "zero_points1, beside float16," : "zero_points1, beside bfloat16,",
                     zero_points, gamma, {half ? at::kInt : own});
}

std::tuple<Tensor, Tensor, Tensor> npu_add_rms_norm_quant(
    const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& scales1,
    const OptionalTensor& maybe_zero_points1, const OptionalTensor& maybe_beta,
    const OptionalTensor& maybe_scales2, const OptionalTensor& maybe_zero_points2,
    std::int64_t axis, double epsilon, bool div_mode, std::optional<std::int64_t> dst_type) {
  using enum Code;
  const Call check("npu_add_rms_norm_quant", "x1", x1);
  check.require(axis == -1, "axis only support -1, but got ", axis);
  check_added_norm(check, x1, x2, gamma, is_chip(Generation::k950));
  const Code code =
      dst_type ? checked_code(check, "dst_type", *dst_type, {kInt8, kE4M3, kE5M2, kHiFloat8})
               : kInt8;
  const Tensor beta =
      checked_like_gamma(check, "beta", or_undefined(maybe_beta), gamma, {x1.scalar_type()});
  const Tensor& zero_points1 = or_undefined(maybe_zero_points1);
  check_static_factors(check, gamma, scales1, zero_points1);
  const Tensor scales2 = checked_like_gamma(
      check, "scales2, like scales1,", or_undefined(maybe_scales2), gamma, {scales1.scalar_type()});
  const Tensor& zero_points2 = or_undefined(maybe_zero_points2);
  check.require(scales2.defined() || !zero_points2.defined(),
                "zero_points2 needs scales2, but got None");
  const c10::ScalarType usual = x1.scalar_type() == at::kHalf ? at::kInt : x1.scalar_type();
  checked_like_gamma(check, "zero_points2", zero_points2, gamma,
                     {zero_points1.defined() ? zero_points1.scalar_type() : usual});
  Tensor y1 = new_codes(check, x1, code);
  Tensor y2 = new_codes(check, x1, code);
  Tensor sum = new_like(x1);
  if (x1.is_meta() || x1.numel() == 0) return {y1, y2, sum};

  std::vector<StaticBranch> branches;
  branches.push_back({floats_of(scales1), floats_of(zero_points1), code_rows(y1, code, x1, gamma)});
  const MutableCodes second = code_rows(y2, code, x1, gamma);
  if (scales2.defined()) branches.push_back({floats_of(scales2), floats_of(zero_points2), second});
  const Context serial{kernel_context().isa};
  const auto encode = [&](std::int64_t row, const Matrix& band) {
    for (const StaticBranch& branch : branches) {
      const Quantization how{Grid::per_column(branch.scales.data()),
                             Grid::per_column(data_or_null(branch.zero_points)), div_mode};
      quantize({band}, how, branch.out.band(row, band.rows), serial);
    }
    if (branches.size() == 1)
      std::memset(second.at(row, 0), unwritten_byte(code), band.rows * second.row_bytes);
  };
  const std::vector<float> shift = floats_of(beta);
  DenseNorm(x1, gamma, epsilon)
      .adding(x2, sum)
      .hand_over({.beta = data_or_null(shift), .consume = encode});
  return {y1, y2, sum};
}

/// One of the two outputs of npu_add_rms_norm_dynamic_quant.
struct DynamicBranch {
  std::vector<float> smoothing;
  MutableCodes out;
  float* scales;

  void encode(std::int64_t row, const Matrix& band, const Context& context) const {
    const auto choose = [this, row](const MeasuredBlocks& blocks) {
      float& scale = scales[row + blocks.row];
      scale = blocks.highest[0] / traits(out.code).largest;
      blocks.highest[0] = divisor_for(scale);
    };
    quantize_blocks({band, Grid::per_column(data_or_null(smoothing))},
                    {.block = {1, band.columns}, .choose = choose}, out.band(row, band.rows),
                    context);
  }
};

using Mask = std::array<bool, 2>;

Mask checked_mask(const Call& check, std::optional<Mask> output_mask, Mask smoothed) {
  const Mask mask = output_mask.value_or(Mask{true, smoothed[0] && smoothed[1]});
  check.require(mask[0] || mask[1],
                "When the output_mask is not empty, at least one of y1 and y2 must be output");
  for (std::size_t i = 0; i < mask.size(); ++i) {
    check.require(mask[i] || !smoothed[i], "smooth_scale", i + 1, " needs output_mask[", i,
                  "] to be True, but it is ", output_mask ? "False" : "None");
  }
  return mask;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> npu_add_rms_norm_dynamic_quant(
    const Tensor& x1, const Tensor& x2, const Tensor& gamma, const OptionalTensor& smooth_scale1,
    const OptionalTensor& smooth_scale2, const OptionalTensor& maybe_beta, double epsilon,
    std::optional<Mask> output_mask, std::optional<std::int64_t> y_dtype) {
  using enum Code;
  const Call check("npu_add_rms_norm_dynamic_quant", "x1", x1);
  check.require(x1.dim() >= 2 && x1.dim() <= kMostDimensions,
                "The x1 should be in 2~8D, but got shape ", x1.sym_sizes());
  check_added_norm(check, x1, x2, gamma, /*allow_float32=*/false);
  check.check_not_empty("x1", x1);
  check.check_rank("gamma", gamma, 1, 1);
  const auto checked = [&](const char* argument, const OptionalTensor& tensor) {
    return checked_like_gamma(check, argument, or_undefined(tensor), gamma, {x1.scalar_type()});
  };
  const std::array smooth{checked("smooth_scale1", smooth_scale1),
                          checked("smooth_scale2", smooth_scale2)};
  const Tensor beta = checked("beta", maybe_beta);
  const Mask mask = checked_mask(check, output_mask, {smooth[0].defined(), smooth[1].defined()});
  const Code code =
      y_dtype ? checked_code(check, "y_dtype", *y_dtype, {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8})
              : kInt8;
  check.require(code != kInt4 || x1.sym_size(-1) % 8 == 0, "The last dim input shape ",
                "must be divisible by 8 if y dtype is int4, but got shape ", x1.sym_sizes());

  // Upstream gives an output that is masked out no dimensions, and so one unwritten element.
  const auto placeholder = [&](c10::ScalarType dtype) {
    Tensor element = new_output({}, dtype, x1);
    const int byte = dtype == at::kFloat ? 0xFF : unwritten_byte(code);
    if (!x1.is_meta()) std::memset(output_data(element), byte, element.nbytes());
    return element;
  };
  const c10::ScalarType carrier = code == kInt4 ? at::kInt : element_type(code).carrier;
  const c10::SymIntArrayRef rows = x1.sym_sizes().slice(0, x1.dim() - 1);
  std::array<Tensor, 2> y;
  std::array<Tensor, 2> scale;
  std::vector<DynamicBranch> branches;
  for (std::size_t i = 0; i < mask.size(); ++i) {
    y[i] = mask[i] ? new_codes(check, x1, code) : placeholder(carrier);
    scale[i] = mask[i] ? new_output(rows, at::kFloat, x1) : placeholder(at::kFloat);
    if (!mask[i] || x1.is_meta()) continue;
    branches.push_back(
        {floats_of(smooth[i]), code_rows(y[i], code, x1, gamma), output_data<float>(scale[i])});
  }
  Tensor sum = new_like(x1);
  if (!x1.is_meta()) {
    const Context serial{kernel_context().isa};
    const auto encode = [&](std::int64_t row, const Matrix& band) {
      for (const DynamicBranch& branch : branches) branch.encode(row, band, serial);
    };
    const std::vector<float> shift = floats_of(beta);
    DenseNorm(x1, gamma, epsilon)
        .adding(x2, sum)
        .hand_over({.beta = data_or_null(shift), .consume = encode});
  }
  return {y[0], y[1], sum, scale[0], scale[1]};
}

const Entries kEntries{
    {.name = "npu::npu_rms_norm"},           {.name = "npu::npu_rms_norm_backward"},
    {.name = "npu::npu_add_rms_norm"},       {.name = "npu::npu_add_rms_norm_cast"},
    {.name = "npu::npu_add_rms_norm_quant"}, {.name = "npu::npu_add_rms_norm_dynamic_quant"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        on_any_device(TORCH_FN(npu_rms_norm)));
  m.impl("npu_rms_norm", c10::DispatchKey::Autograd, TORCH_FN(rms_norm_with_gradient));
  m.def(
      "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> "
      "(Tensor, Tensor)",
      on_any_device(TORCH_FN(npu_rms_norm_backward)));
  m.def(
      "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> "
      "(Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(npu_add_rms_norm)));
  m.def(
      "npu_add_rms_norm_cast(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(npu_add_rms_norm_cast)));
  m.def(
      "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, "
      "Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, "
      "*, int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None) -> "
      "(Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(npu_add_rms_norm_quant)));
  m.def(
      "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, "
      "Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, "
      "float epsilon=1e-6, bool[2]? output_mask=None, int? y_dtype=None) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(npu_add_rms_norm_dynamic_quant)));
}

}  // namespace foothill::npu::rms_norm_ops
