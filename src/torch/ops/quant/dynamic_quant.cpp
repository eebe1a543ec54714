// Quantising with a float32 scale that is measured for each token, channel or tensor.

#include "kernels/quantize/scales.h"
#include "kernels/table.h"
#include "kernels/views.h"
#include "support/parallel.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::dynamic_quant_ops {
namespace {

constexpr std::int64_t kMaxExperts = 1024;

Tensor smooth_scales(const Call& call, const Tensor& input, Dtypes dtypes, bool per_channel) {
  const Tensor ends = call.tensor("group_index", {at::kInt}, 1);
  const c10::SymInt length = input.sym_size(per_channel ? -2 : -1);
  if (!ends.defined()) return call.shaped("smooth_scales", dtypes, {{length}});
  call.require(call.given("smooth_scales"), "group_index needs smooth_scales, but got None");
  call.require(!per_channel, "group_index must be None when quant_mode is 'perchannel'");
  const c10::SymInt groups = ends.sym_size(0);
  call.require(groups >= 1 && groups <= kMaxExperts, "group_index must have 1 to ", kMaxExperts,
               " groups, but got ", groups);
  return call.shaped("smooth_scales", dtypes, {{groups, length}});
}

/// The input's rows, in bands that each have their own smoothing or their own channel scales.
struct SmoothedBands {
  const Call& call;
  const Tensor dense;
  const Tensor& smooth;
  const bool per_channel;
  const Matrix x = rows_of(dense, dense.size(-1));
  const std::vector<Band> bands =
      per_channel ? equal_bands(x.rows, dense.size(-2))
                  : row_groups(call, "group_index", Grouping::kEnds, x.rows, true);

  std::int64_t count() const { return std::ssize(bands); }

  /// Calls `body(index, band, source, context)` for each band that has rows.
  template <class Body>
  void for_each(const Context& context, const Body& body) const {
    const double cycles = kQuantizeCycles * static_cast<double>(dense.numel()) / count();
    for_each_job(context, count(), cycles, [&](std::int64_t index, const Context& where) {
      const Band band = bands[index];
      if (band.count == 0) return;
      Source source{x.block(band.first, 0, band.count, x.columns)};
      std::vector<float> factors(smooth.defined() ? smooth.size(-1) : 0);
      if (smooth.defined()) {
        const Vector row =
            advanced(vector_of(smooth), smooth.dim() == 2 ? index * smooth.stride(0) : 0);
        gather(kernel_table(where.isa), row, std::ssize(factors), DType::kFloat32, factors.data());
        source.smoothing = (per_channel ? Grid::per_row : Grid::per_column)(factors.data());
      }
      body(index, band, source, where);
    });
  }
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
    const float start = least_extreme(extreme);
    std::vector<float> each(bands.count(), start);
    bands.for_each(context, [&](std::int64_t i, Band, const Source& source, const Context& where) {
      each[i] = measure(source, extreme, start, where);
    });
    return measure({{each.data(), DType::kFloat32, 1, bands.count()}}, extreme, start, context);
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
    const BlockShape block = per_token ? BlockShape{1, y.columns} : BlockShape{band.count, 1};
    const auto choose = [&rule, first](const MeasuredBlocks& blocks) {
      rule(first + blocks.row + blocks.first_column, blocks.highest, blocks.lowest);
    };
    quantize_blocks(source,
                    {.block = block, .choose = choose, .asymmetric = rule.offsets != nullptr},
                    y.band(band.first, band.count), where);
  };
  bands.for_each(kernel_context(), each);
}

Results dynamic_quant(const Call& call, bool asymmetric) {
  using enum Code;
  const Tensor input = call.tensor("input");
  call.require(input.dim() > 1, "Input shape dim should be greater than 1, but got shape ",
               input.sym_sizes());
  call.check_tensor("input", input, kHalves);
  const Code code = code_argument(call, "dst_type", {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8});
  const float largest = checked_largest(call, code);
  const std::string_view mode = call.word("quant_mode", {"pertoken", "perchannel", "pertensor"});
  const bool per_token = mode == "pertoken", per_channel = mode == "perchannel";
  const Dtypes own = {input.scalar_type()};
  const Tensor smooth = smooth_scales(call, input, asymmetric ? own : kHalves, per_channel);
  if (asymmetric && !per_token) {
    call.require_chip(Chips::kOnly950, c10::str("quant_mode '", mode, "'"));
  }

  c10::SymDimVector shape(input.sym_sizes());
  shape.erase(shape.end() - (per_token ? 1 : 2));
  if (!per_token && !per_channel) shape = {1};
  const Tensor y = new_codes(call, input, code);
  const Tensor scale = call.empty(shape, at::kFloat);
  const Tensor offset = asymmetric ? call.empty(shape, at::kFloat) : Tensor();
  if (call.has_values() && input.numel() == 0) {
    scale.zero_();
    if (asymmetric) offset.zero_();
  } else if (call.has_values()) {
    const SmoothedBands bands{call, input.contiguous(), smooth, per_channel};
    const MutableCodes codes{output_data(y), code, bands.x.rows, input.size(-1)};
    const ScaleRule rule{is_integer(code) ? traits(code).lowest : -largest, largest,
                         output_data<float>(scale),
                         asymmetric ? output_data<float>(offset) : nullptr};
    if (per_token || per_channel) {
      quantize_lines(bands, rule, codes, per_token);
    } else {
      quantize_whole(bands, rule, codes);
    }
  }
  return asymmetric ? Results{y, scale, offset} : Results{y, scale};
}

const std::string kArguments =
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    "str quant_mode='pertoken', float dst_type_max=0.0)";

const Operators kOperators{
    {.schema = "npu_dynamic_quant" + kArguments + " -> (Tensor, Tensor)",
     .run = [](const Call& call) { return dynamic_quant(call, /*asymmetric=*/false); },
     .tuned = true,
     .notes = "With `quant_mode='perchannel'`, `smooth_scales` has a value for each row. For "
              "HiFloat8, `dst_type_max` takes the place of the format's largest value."},
    {.schema = "npu_dynamic_quant_asymmetric" + kArguments + " -> (Tensor, Tensor, Tensor)",
     .run = [](const Call& call) { return dynamic_quant(call, /*asymmetric=*/true); },
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::dynamic_quant_ops
