// Quantising with a float32 scale that is measured for each token, channel or tensor.

#include <torch/library.h>

#include <string_view>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "kernels/table.h"
#include "kernels/views.h"
#include "support/parallel.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::dynamic_quant_ops {
namespace {

constexpr std::int64_t kMostExperts = 1024;

enum class Mode : std::uint8_t { kPerToken, kPerChannel, kPerTensor };

Mode checked_mode(const Call& check, std::string_view quant_mode) {
  if (quant_mode == "pertoken") return Mode::kPerToken;
  if (quant_mode == "perchannel") return Mode::kPerChannel;
  check.require(quant_mode == "pertensor", "quant_mode must be 'pertoken', ",
                "'perchannel' or 'pertensor', but got '", quant_mode, "'");
  return Mode::kPerTensor;
}

void check_smoothing(const Call& check, const at::Tensor& input, const at::Tensor& smooth,
                     const at::Tensor& ends, Mode mode) {
  check.check_tensor("smooth_scales", smooth, {at::kHalf, at::kBFloat16});
  if (!ends.defined()) {
    const c10::SymInt length = input.sym_size(mode == Mode::kPerChannel ? -2 : -1);
    return check.check_shape("smooth_scales", smooth, {{length}});
  }
  check.require(smooth.defined(), "group_index needs smooth_scales, but got None");
  check.require(mode != Mode::kPerChannel,
                "group_index must be None when quant_mode is 'perchannel'");
  check_group_ends(check, "group_index", ends);
  TORCH_CHECK(ends.sym_size(0) >= 1 && ends.sym_size(0) <= kMostExperts, check.op(),
              ": group_index must have 1 to ", kMostExperts, " groups, but got ", ends.sym_size(0));
  check.check_shape("smooth_scales", smooth, {{ends.sym_size(0), input.sym_size(-1)}});
}

c10::SymDimVector scale_shape(const at::Tensor& input, Mode mode) {
  if (mode == Mode::kPerTensor) return {1};
  c10::SymDimVector shape(input.sym_sizes());
  shape.erase(shape.end() - (mode == Mode::kPerToken ? 1 : 2));
  return shape;
}

/// The input's rows, in bands that each have their own smoothing or their own channel scales.
class SmoothedBands {
 public:
  SmoothedBands(const Call& check, const at::Tensor& input, const at::Tensor& smooth,
                const at::Tensor& ends, Mode mode)
      : dense_(input.contiguous()), x_(rows_of(dense_, input.size(-1))), smooth_(smooth) {
    if (ends.defined()) {
      bands_ = checked_groups(check, "group_index", ends, x_.rows);
      return;
    }
    along_rows_ = mode == Mode::kPerChannel;
    bands_ = equal_bands(x_.rows, along_rows_ ? input.size(-2) : x_.rows);
  }

  const Matrix& matrix() const { return x_; }
  std::int64_t count() const { return std::ssize(bands_); }

  /// Calls `body(index, band, source, context)` for each band that has rows.
  template <class Body>
  void for_each(const Context& context, const Body& body) const {
    const double cycles = kQuantizeCycles * static_cast<double>(dense_.numel()) / count();
    for_each_job(context, count(), cycles, [&](std::int64_t index, const Context& where) {
      const Band band = bands_[index];
      if (band.count == 0) return;
      Source source{x_.block(band.first, 0, band.count, x_.columns)};
      const std::vector<float> factors = smoothing(index, where);
      if (smooth_.defined()) {
        source.smoothing = (along_rows_ ? Grid::per_row : Grid::per_column)(factors.data());
      }
      body(index, band, source, where);
    });
  }

 private:
  std::vector<float> smoothing(std::int64_t index, const Context& context) const {
    if (!smooth_.defined()) return {};
    Vector row = vector_of(smooth_);
    if (smooth_.dim() == 2) {
      row.data =
          static_cast<const std::byte*>(row.data) + bytes(row.dtype, index * smooth_.stride(0));
    }
    std::vector<float> factors(smooth_.size(-1));
    gather(kernel_table(context.isa), row, std::ssize(factors), DType::kFloat32, factors.data());
    return factors;
  }

  at::Tensor dense_;
  Matrix x_;
  const at::Tensor& smooth_;
  std::vector<Band> bands_;
  bool along_rows_ = false;
};

/// Turns measurements into factors, and records them.
struct ScaleRule {
  float lowest;
  float largest;
  float* scales;
  float* offsets;  ///< Null if symmetric.

  void operator()(std::int64_t first, std::span<float> high, std::span<float> low) const {
    for (std::size_t i = 0; i < high.size(); ++i) {
      if (offsets == nullptr) {
        scales[first + i] = high[i] / largest;
        high[i] = divisor_for(scales[first + i]);
      } else {
        const float scale = (high[i] - low[i]) / (largest - lowest);
        low[i] = offsets[first + i] = largest - high[i] / scale;
        high[i] = scales[first + i] = scale;
      }
    }
  }
};

void quantize_whole(const SmoothedBands& bands, const ScaleRule& rule, const MutableCodes& y) {
  const Context context = kernel_context();
  const auto measure_all = [&](Extreme extreme) {
    const float least = least_extreme(extreme);
    std::vector<float> each(bands.count(), least);
    bands.for_each(context, [&](std::int64_t i, Band, const Source& source, const Context& where) {
      each[i] = measure(source, extreme, least, where);
    });
    return measure({{each.data(), DType::kFloat32, 1, bands.count()}}, extreme, least, context);
  };
  const bool asymmetric = rule.offsets != nullptr;
  float scale = measure_all(asymmetric ? Extreme::kHighest : Extreme::kMagnitude);
  float offset = asymmetric ? measure_all(Extreme::kLowest) : 0;
  rule(0, {&scale, 1}, {&offset, 1});
  const Quantization how{Grid::shared(&scale), Grid::shared(asymmetric ? &offset : nullptr), true};
  bands.for_each(context, [&](std::int64_t, Band band, const Source& source, const Context& where) {
    quantize(source, how, y.band(band.first, band.count), where);
  });
}

void quantize_lines(const SmoothedBands& bands, const ScaleRule& rule, const MutableCodes& y,
                    bool per_token) {
  const auto each = [&](std::int64_t index, Band band, const Source& source, const Context& where) {
    const std::int64_t first = per_token ? band.first : index * y.columns;
    const BlockQuantization how{
        .block = per_token ? BlockShape{1, y.columns} : BlockShape{band.count, 1},
        .choose =
            [&rule, first](const MeasuredBlocks& blocks) {
              rule(first + blocks.row + blocks.first_column, blocks.highest, blocks.lowest);
            },
        .asymmetric = rule.offsets != nullptr};
    quantize_blocks(source, how, y.band(band.first, band.count), where);
  };
  bands.for_each(kernel_context(), each);
}

template <bool kAsymmetric>
auto dynamic_quant(const at::Tensor& input, const std::optional<at::Tensor>& smooth_scales,
                   const std::optional<at::Tensor>& group_index,
                   std::optional<std::int64_t> dst_type, std::string_view quant_mode,
                   double dst_type_max) {
  using enum Code;
  const Call check(kAsymmetric ? "npu_dynamic_quant_asymmetric" : "npu_dynamic_quant", "input",
                   input);
  check.require(input.dim() > 1, "Input shape dim should be greater than 1, but got ", "shape ",
                input.sym_sizes());
  check.check_tensor("input", input, {at::kHalf, at::kBFloat16});
  const Code code =
      dst_type ? checked_code(check, "dst_type", *dst_type, {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8})
               : kInt8;
  const float largest = checked_largest(check, code, dst_type_max);
  const Mode mode = checked_mode(check, quant_mode);
  const at::Tensor& smooth = or_undefined(smooth_scales);
  const at::Tensor& ends = or_undefined(group_index);
  check_smoothing(check, input, smooth, ends, mode);
  if constexpr (kAsymmetric) {
    check.check_tensor("smooth_scales, like input,", smooth, {input.scalar_type()});
    if (mode != Mode::kPerToken)
      check.require_chip(Chips::kOnly950, c10::str("quant_mode '", quant_mode, "'"));
  }

  at::Tensor y = new_codes(check, input, code);
  const c10::SymDimVector shape = scale_shape(input, mode);
  at::Tensor scale = new_output(shape, at::kFloat, input);
  at::Tensor offset = kAsymmetric ? new_output(shape, at::kFloat, input) : at::Tensor();
  if (!input.is_meta() && input.numel() == 0) {
    scale.zero_();
    if (kAsymmetric) offset.zero_();
  } else if (!input.is_meta()) {
    const SmoothedBands bands(check, input, smooth, ends, mode);
    const MutableCodes codes{output_data(y), code, bands.matrix().rows, input.size(-1)};
    const ScaleRule rule{is_integer(code) ? traits(code).lowest : -largest, largest,
                         output_data<float>(scale),
                         kAsymmetric ? output_data<float>(offset) : nullptr};
    if (mode == Mode::kPerTensor) {
      quantize_whole(bands, rule, codes);
    } else {
      quantize_lines(bands, rule, codes, mode == Mode::kPerToken);
    }
  }
  if constexpr (kAsymmetric) {
    return std::tuple(std::move(y), std::move(scale), std::move(offset));
  } else {
    return std::tuple(std::move(y), std::move(scale));
  }
}

const Entries kEntries{
    {.name = "npu::npu_dynamic_quant"},
    {.name = "npu::npu_dynamic_quant_asymmetric"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
      "int? dst_type=None, str quant_mode=\"pertoken\", float dst_type_max=0.0) "
      "-> (Tensor, Tensor)",
      on_any_device(TORCH_FN(dynamic_quant<false>)));
  m.def(
      "npu_dynamic_quant_asymmetric(Tensor input, *, Tensor? smooth_scales=None, "
      "Tensor? group_index=None, int? dst_type=None, str quant_mode=\"pertoken\", "
      "float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(dynamic_quant<true>)));
}

}  // namespace foothill::npu::dynamic_quant_ops
