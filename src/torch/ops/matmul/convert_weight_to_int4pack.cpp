// Packs eight four-bit weights into each 32-bit word.

#include <span>

#include "support/parallel.h"
#include "torch/device/memory/format.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::convert_weight_to_int4pack_ops {
namespace {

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
void pack_words(const Tensor& weight, const Tensor& packed, ToNibble to_nibble) {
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
void report_wide_values(const Call& call, const Tensor& weight) {
  const auto [min, max] =
      std::ranges::minmax(std::span(weight.const_data_ptr<std::int32_t>(), weight.numel()));
  if (min >= 0 ? max <= 15 : min >= -8 && max <= 7) return;
  report_argument(
      call,
      c10::str("the chip keeps only the low four bits of weight, which holds ", min, " to ", max),
      "Clamp weight to [-8, 7].");
}

Results convert_weight_to_int4pack(const Call& call) {
  const Tensor weight = call.tensor("weight");
  const c10::ScalarType dtype = weight.scalar_type();
  call.require(weight.is_contiguous(), "weight should be contiguous, but got strides ",
               weight.sym_strides());
  call.require(weight.dim() == 2 || weight.dim() == 3,
               "weight shape only support dim num 2/3, but it is ", weight.dim());
  call.require(dtype == at::kInt || dtype == at::kFloat,
               "weight dtype only support int32 and float32, but it is ", dtype_name(dtype));
  c10::SymDimVector shape(weight.sym_sizes());
  call.require(weight.sym_numel() != 0, "weight dim should be greater than 0, but got shape ",
               weight.sym_sizes());
  call.require(shape.back() % 8 == 0, "weight last dim should be the multiple of 8, but it is ",
               shape.back());
  if (dtype == at::kFloat) call.require_chip(Chips::kOnly950, "a float32 weight");
  if (weight.dim() == 3) call.require_chip(Chips::kOnly950, "a weight of 3 dimensions");

  shape.back() /= 8;
  const Tensor packed = call.empty(shape, dtype);
  if (!call.has_values()) return {packed};
  if (dtype == at::kInt) {
    if (finds_hazards()) report_wide_values(call, weight);
    pack_words(weight, packed, [](std::uint32_t value) { return value & 15; });
  } else {
    pack_words(weight, packed, [](std::uint32_t bits) { return kE2M1ByTopBits[bits >> 22]; });
  }
  if (is_nz(format_of(weight))) set_format(packed, packed_format(format_of(weight)));
  return {packed};
}

const Operators kOperators{
    {.schema = "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
     .run = convert_weight_to_int4pack,
     .ignores = "inner_k_tiles",
     .notes = "An int32 `weight` that fits neither -8 to 7 nor 0 to 15 is a hazard. A float32 one "
              "is packed as E2M1. An NZ one stays NZ."},
};

}  // namespace
}  // namespace foothill::npu::convert_weight_to_int4pack_ops
