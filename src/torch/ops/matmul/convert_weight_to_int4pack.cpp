// Packing scales and four-bit weights into the words that the quantised matmuls take.

#include <torch/library.h>

#include <algorithm>
#include <array>
#include <span>

#include "support/parallel.h"
#include "support/quant_param.h"
#include "torch/device/memory/format.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::matmul_packing {
namespace {

c10::SymIntArrayRef checked_param_shape(const Call& check, const at::Tensor& scale,
                                        const at::Tensor& offset) {
  for (const auto& [argument, tensor] : {std::pair{"scale", scale}, {"offset", offset}}) {
    check.check_tensor(argument, tensor, {at::kFloat});
    check.check_rank(argument, tensor, 1, 2);
    check.check_not_empty(argument, tensor);
  }
  if (!offset.defined()) return scale.sym_sizes();
  const c10::SymInt n = scale.sym_size(-1);
  if (scale.dim() == 2) {
    check.check_shape("scale, beside an offset,", scale, {{1, n}});
    check.check_shape("offset", offset, {{1, n}});
  } else if (n == 1 && offset.dim() == 1) {
    return offset.sym_sizes();
  } else {
    check.check_shape("offset", offset, {{n}, {1}});
  }
  return scale.sym_sizes();
}

at::Tensor trans_quant_param(const at::Tensor& scale, const std::optional<at::Tensor>& maybe_offset,
                             std::optional<std::int64_t> round_mode) {
  const Call check("npu_trans_quant_param", "scale", scale);
  const at::Tensor& offset = or_undefined(maybe_offset);
  const std::int64_t mode = round_mode.value_or(0);
  check.require(mode == 0 || mode == 1, "round_mode must be 0 or 1, but got ", mode);
  at::Tensor out = new_output(checked_param_shape(check, scale, offset), at::kLong, scale);
  if (scale.is_meta()) return out;

  const std::vector<float> scales = floats_of(scale);
  const std::vector<float> offsets = offset.defined() ? floats_of(offset) : std::vector{0.0F};
  auto* words = output_data<std::int64_t>(out);
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    const float value = scales[scales.size() == 1 ? 0 : i];
    words[i] = pack_quant_param(mode == 1 ? rounded_scale(value) : value,
                                offsets[offsets.size() == 1 ? 0 : i]);
  }
  return out;
}

/// The E2M1 code for the top ten bits of a float32. Bits that match no value give 0.
constexpr auto kE2M1ByTopBits = [] {
  constexpr std::array kSizes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  std::array<std::uint8_t, 1024> codes{};
  for (std::uint8_t code = 0; code < 16; ++code) {
    codes[std::bit_cast<std::uint32_t>(kSizes[code % 8]) >> 22 | code / 8 << 9] = code;
  }
  return codes;
}();

template <class ToNibble>
void pack_words(const at::Tensor& weight, const at::Tensor& packed, ToNibble to_nibble) {
  const auto* in = static_cast<const std::uint32_t*>(weight.const_data_ptr());
  auto* out = static_cast<std::uint32_t*>(output_data(packed));
  for_each_range(kernel_context(), packed.numel(), 8, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      std::uint32_t word = 0;
      for (int j = 0; j < 8; ++j) word |= std::uint32_t{to_nibble(in[8 * i + j])} << 4 * j;
      out[i] = word;
    }
  });
}

Format packed_format(Format format) {
  if (format == Format::kFractalNzC016) return Format::kFractalNzC02;
  return format == Format::kFractalNzC032 ? Format::kFractalNzC04 : Format::kFractalNz;
}

/// Four bits hold -8 to 7, or 0 to 15 for callers that shift them afterwards.
void report_wide_values(const Call& check, const at::Tensor& weight) {
  const auto [least, most] =
      std::ranges::minmax(std::span(weight.const_data_ptr<std::int32_t>(), weight.numel()));
  if (least >= 0 ? most <= 15 : least >= -8 && most <= 7) return;
  report_argument(check.op(),
                  c10::str("the chip keeps only the low four bits of weight, which holds ", least,
                           " to ", most),
                  "Clamp weight to [-8, 7].");
}

/// Upstream too ignores inner_k_tiles.
at::Tensor convert_weight_to_int4pack(const at::Tensor& weight, std::int64_t /*inner_k_tiles*/) {
  const Call check("npu_convert_weight_to_int4pack", "weight", weight);
  const c10::ScalarType dtype = weight.scalar_type();
  TORCH_CHECK(weight.is_contiguous(), check.op(), ": weight should be contiguous, but got strides ",
              weight.sym_strides());
  check.require(weight.dim() == 2 || weight.dim() == 3,
                "weight shape only support dim num 2/3, but it is ", weight.dim());
  check.require(dtype == at::kInt || dtype == at::kFloat,
                "weight dtype only support int32 and float32, but it is ", dtype_name(dtype));
  check.require(weight.sym_numel() != 0, "weight dim should be greater than 0, but got shape ",
                weight.sym_sizes());
  TORCH_CHECK(weight.sym_size(-1) % 8 == 0, check.op(),
              ": weight last dim should be the multiple of 8, but it is ", weight.sym_size(-1));
  if (dtype == at::kFloat) check.require_chip(Chips::kOnly950, "a float32 weight");
  if (weight.dim() == 3) check.require_chip(Chips::kOnly950, "a weight of 3 dimensions");

  c10::SymDimVector shape(weight.sym_sizes());
  shape.back() /= 8;
  at::Tensor packed = new_output(shape, dtype, weight);
  if (weight.is_meta()) return packed;
  if (dtype == at::kInt) {
    if (finds_hazards()) report_wide_values(check, weight);
    pack_words(weight, packed, [](std::uint32_t value) { return value & 15; });
  } else {
    pack_words(weight, packed, [](std::uint32_t bits) { return kE2M1ByTopBits[bits >> 22]; });
  }
  if (is_nz(format_of(weight))) set_format(packed, packed_format(format_of(weight)));
  return packed;
}

const Entries kEntries{
    {.name = "npu::npu_trans_quant_param", .tuned = false},
    {.name = "npu::npu_convert_weight_to_int4pack", .tuned = false},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
        on_any_device(TORCH_FN(trans_quant_param)));
  m.def("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
        on_any_device(TORCH_FN(convert_weight_to_int4pack)));
}

}  // namespace foothill::npu::matmul_packing
