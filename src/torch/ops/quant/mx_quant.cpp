// The OCP Microscaling formats: small floats with a power of two for each block.

#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <string_view>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "support/integers.h"
#include "support/parallel.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::mx_quant_ops {
namespace {

using Result = std::tuple<at::Tensor, at::Tensor>;

constexpr std::int64_t kMostDimensions = 7;

struct MxRule {
  Code code;
  Rounding rounding;
  float bound;  ///< What the scale must bring a block within, or 0 for the OCP rule.

  std::uint8_t scale(float magnitude) const {
    return bound == 0 ? mx_scale(magnitude, code) : mx_covering_scale(magnitude, bound);
  }
};

Rounding checked_rounding(const Call& check, std::string_view mode, Code code) {
  if (mode == "rint") return Rounding::kNearestEven;
  TORCH_CHECK(traits(code).bits == 4 && (mode == "round" || mode == "floor"), check.op(),
              ": round_mode must be 'rint', or for float4 'round' or 'floor', but got '", mode,
              "' for ", element_type(code).name);
  return mode == "round" ? Rounding::kNearestAway : Rounding::kDown;
}

MxRule checked_rule(const Call& check, const at::Tensor& input, std::string_view round_mode,
                    std::int64_t dst_type, std::int64_t scale_alg, double dst_type_max) {
  using enum Code;
  const Code code = checked_code(check, "dst_type", dst_type, {kE4M3, kE5M2, kE2M1, kE1M2});
  check.check_tensor("the input", input, {at::kHalf, at::kBFloat16, at::kFloat});
  TORCH_CHECK(scale_alg == 0 || (scale_alg == 1 && traits(code).bits == 8) ||
                  (scale_alg == 2 && code == kE2M1),
              check.op(), ": scale_alg must be 0, or 1 for float8, or 2 for float4_e2m1fn_x2, ",
              "but got ", scale_alg, " for ", element_type(code).name);
  check.require(dst_type_max == 0 || (scale_alg == 2 && dst_type_max >= 6 && dst_type_max <= 12),
                "dst_type_max must be 0, or with scale_alg 2 from 6 to 12, but got ", dst_type_max);
  const float bound = dst_type_max == 0 ? traits(code).largest : static_cast<float>(dst_type_max);
  return {code, checked_rounding(check, round_mode, code), scale_alg == 0 ? 0 : bound};
}

std::int64_t checked_axis(const Call& check, const char* argument, const at::Tensor& tensor,
                          std::int64_t axis) {
  check.check_rank(argument, tensor, 1, kMostDimensions);
  check.require(axis >= -tensor.dim() && axis < tensor.dim(), "Param (axis) is out of ", argument,
                " dimension range: got ", axis, " for shape ", tensor.sym_sizes());
  return axis < 0 ? axis + tensor.dim() : axis;
}

void check_has_matrices(const Call& check, const at::Tensor& input) {
  check.require(input.dim() >= 2, "The input should be at least 2D, but got shape ",
                input.sym_sizes());
  check.check_rank("input", input, 2, kMostDimensions);
}

/// Zeros, which is what pads an odd number of blocks.
at::Tensor new_scales(c10::SymIntArrayRef shape, const at::Tensor& like) {
  at::Tensor scales = new_output(shape, at::kByte, like);
  if (!like.is_meta()) {
    std::fill_n(output_data<std::uint8_t>(scales), scales.numel(), std::uint8_t{0});
  }
  return scales;
}

/// Where a block's scale lies among scales of shape `(pairs, inner, 2)`.
constexpr std::int64_t paired(std::int64_t block, std::int64_t inner, std::int64_t position) {
  return (block / 2 * inner + position) * 2 + block % 2;
}

/// Quantises bands of a tensor's rows, each as a matrix of its own. Calls
/// `record(band, block row, block column, scale)` for each block.
template <class Record>
void quantize_bands(const at::Tensor& input, std::int64_t columns, const std::vector<Band>& bands,
                    BlockShape block, const MxRule& rule, const at::Tensor& codes,
                    const Record& record) {
  const at::Tensor dense = input.contiguous();
  const Matrix x = rows_of(dense, columns);
  const MutableCodes y{output_data(codes), rule.code, x.rows, columns};
  const auto quantize_band = [&](std::int64_t index, const Context& where) {
    const auto choose = [&](const MeasuredBlocks& blocks) {
      std::int64_t column = blocks.first_column;
      for (float& value : blocks.highest) {
        const std::uint8_t scale = rule.scale(value);
        record(index, blocks.row, column++, scale);
        value = mx_reciprocal(scale);
      }
    };
    const Band band = bands[index];
    quantize_blocks({x.block(band.first, 0, band.count, columns)},
                    {.block = block, .choose = choose, .divide = false, .rounding = rule.rounding},
                    y.band(band.first, band.count), where);
  };
  const double cycles = kQuantizeCycles * static_cast<double>(input.numel()) / bands.size();
  for_each_job(kernel_context(), std::ssize(bands), cycles, quantize_band);
}

Result quantize_along(const Call& check, const at::Tensor& input, std::int64_t axis,
                      std::int64_t block, const MxRule& rule) {
  at::Tensor codes = new_codes(check, input, rule.code);
  at::Tensor scale = new_scales(mx_scale_shape(input.sym_sizes(), axis, block), input);
  if (input.is_meta() || input.numel() == 0) return {codes, scale};

  auto* scales = output_data<std::uint8_t>(scale);
  const std::int64_t length = input.size(axis);
  const std::int64_t inner = c10::multiply_integers(input.sizes().slice(axis + 1));
  const std::int64_t step = 2 * scale.size(axis) * inner;
  if (inner == 1) {
    quantize_bands(input, length, {{0, input.numel() / length}}, {1, block}, rule, codes,
                   [=](std::int64_t, std::int64_t row, std::int64_t column, std::uint8_t value) {
                     scales[row * step + column] = value;
                   });
  } else {
    quantize_bands(
        input, inner, equal_bands(input.numel() / inner, length), {block, 1}, rule, codes,
        [=](std::int64_t outer, std::int64_t row, std::int64_t column, std::uint8_t value) {
          scales[outer * step + paired(row, inner, column)] = value;
        });
  }
  return {codes, scale};
}

Result dynamic_mx_quant(const at::Tensor& input, std::int64_t axis, std::string_view round_mode,
                        std::int64_t dst_type, std::int64_t block_size,
                        std::optional<std::int64_t> scale_alg, double dst_type_max,
                        double max_low_bound) {
  const Call check("npu_dynamic_mx_quant", "input", input);
  const MxRule rule =
      checked_rule(check, input, round_mode, dst_type, scale_alg.value_or(0), dst_type_max);
  axis = checked_axis(check, "input", input, axis);
  check.require(block_size > 0 && block_size <= 1024 && block_size % kMxBlock == 0,
                "Param (block_size) must be divisible by 32 and no greater than 1024, greater ",
                "than 0, but got ", block_size);
  check.require<c10::NotImplementedError>(
      max_low_bound == 0, "max_low_bound is not implemented, but got ", max_low_bound);
  return quantize_along(check, input, axis, block_size, rule);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> dynamic_mx_quant_with_dual_axis(
    const at::Tensor& input, std::string_view round_mode, std::int64_t dst_type,
    std::int64_t scale_alg, std::optional<double> dst_type_max) {
  const Call check("npu_dynamic_mx_quant_with_dual_axis", "input", input);
  const MxRule rule =
      checked_rule(check, input, round_mode, dst_type, scale_alg, dst_type_max.value_or(0));
  check_has_matrices(check, input);
  return std::tuple_cat(quantize_along(check, input, input.dim() - 1, kMxBlock, rule),
                        quantize_along(check, input, input.dim() - 2, kMxBlock, rule));
}

Result grouped_dynamic_mx_quant(const at::Tensor& x, const at::Tensor& group_index,
                                std::string_view round_mode, std::int64_t dst_type,
                                std::int64_t blocksize, std::optional<std::int64_t> scale_alg,
                                std::optional<double> dst_type_max) {
  const Call check("npu_grouped_dynamic_mx_quant", "x", x);
  const MxRule rule =
      checked_rule(check, x, round_mode, dst_type, scale_alg.value_or(0), dst_type_max.value_or(0));
  check.require(x.dim() == 2, "X dimNum should be 2, got ", x.dim());
  check.require(blocksize == kMxBlock, "Parameter blocksize must be 32, got ", blocksize);
  check_group_ends(check, "group_index", group_index);
  at::Tensor codes = new_codes(check, x, rule.code);
  const c10::SymInt pairs = x.sym_size(0) / (2 * kMxBlock) + group_index.sym_size(0);
  at::Tensor scale = new_scales({pairs, x.sym_size(1), 2}, x);
  if (x.is_meta()) return {codes, scale};

  const std::vector<Band> groups = checked_groups(check, "group_index", group_index, x.size(0));
  if (x.numel() == 0) return {codes, scale};
  auto* scales = output_data<std::uint8_t>(scale);
  const std::int64_t columns = x.size(1);
  quantize_bands(
      x, columns, groups, {kMxBlock, 1}, rule, codes,
      [&](std::int64_t group, std::int64_t row, std::int64_t column, std::uint8_t value) {
        const std::int64_t first_pair = groups[group].first / (2 * kMxBlock) + group;
        scales[paired(2 * first_pair + row, columns, column)] = value;
      });
  return {codes, scale};
}

/// A block is 32 x 32. Its scale is repeated in the layouts of both axes.
std::tuple<at::Tensor, at::Tensor, at::Tensor> dynamic_block_mx_quant(const at::Tensor& input,
                                                                      std::string_view round_mode,
                                                                      std::int64_t dst_type,
                                                                      std::int64_t scale_alg,
                                                                      double dst_type_max) {
  const Call check("npu_dynamic_block_mx_quant", "input", input);
  const MxRule rule = checked_rule(check, input, round_mode, dst_type, scale_alg, dst_type_max);
  check_has_matrices(check, input);
  at::Tensor codes = new_codes(check, input, rule.code);
  at::Tensor of_rows = new_scales(mx_scale_shape(input.sym_sizes(), input.dim() - 1), input);
  at::Tensor of_columns = new_scales(mx_scale_shape(input.sym_sizes(), input.dim() - 2), input);
  if (input.is_meta() || input.numel() == 0) return {codes, of_rows, of_columns};

  const std::int64_t rows = input.size(-2);
  const std::int64_t columns = input.size(-1);
  const std::int64_t row_step = 2 * of_rows.size(-2);
  const std::int64_t matrix_step = 2 * of_columns.size(-3) * columns;
  auto* row_scales = output_data<std::uint8_t>(of_rows);
  auto* column_scales = output_data<std::uint8_t>(of_columns);
  const auto record = [=](std::int64_t matrix, std::int64_t row, std::int64_t column,
                          std::uint8_t value) {
    for (std::int64_t i = row * kMxBlock; i < smaller(rows, (row + 1) * kMxBlock); ++i) {
      row_scales[(matrix * rows + i) * row_step + column] = value;
    }
    for (std::int64_t j = column * kMxBlock; j < smaller(columns, (column + 1) * kMxBlock); ++j) {
      column_scales[matrix * matrix_step + paired(row, columns, j)] = value;
    }
  };
  quantize_bands(input, columns, equal_bands(input.numel() / columns, rows), {kMxBlock, kMxBlock},
                 rule, codes, record);
  return {codes, of_rows, of_columns};
}

at::Tensor anti_mx_quant(const at::Tensor& x, const at::Tensor& mxscale,
                         std::optional<std::int64_t> maybe_axis,
                         std::optional<std::int64_t> dst_type,
                         std::optional<std::int64_t> src_type) {
  using enum Code;
  const Call check("npu_anti_mx_quant", "x", x);
  check.check_needed("mxscale", mxscale);
  // Upstream reads None as float4, though the default is float8.
  const Code code =
      checked_code(check, "src_type", src_type.value_or(296), {kE4M3, kE5M2, kE2M1, kE1M2});
  const bool packed = traits(code).bits == 4;
  check.check_tensor(packed ? "When src_type is float4, x dtype"
                            : "For float8, x dtype must be same as src_type: x",
                     x, {element_type(code).carrier});
  const c10::ScalarType dtype =
      dst_type ? checked_dtype(check, "dst_type", *dst_type, {at::kHalf, at::kBFloat16, at::kFloat})
               : at::kBFloat16;
  const std::int64_t axis = checked_axis(check, "x", x, maybe_axis.value_or(-1));
  c10::SymDimVector shape(x.sym_sizes());
  if (packed) shape.back() *= 2;
  check.check_tensor("mxscale", mxscale, {at::kByte, at::kFloat8_e8m0fnu});
  check.check_shape("mxscale", mxscale, {mx_scale_shape(shape, axis)});
  at::Tensor out = new_output(shape, dtype, x);
  if (x.is_meta() || x.numel() == 0) return out;

  const at::Tensor dense = x.contiguous();
  const std::vector<float> scales = floats_of(unpaired_scales(mxscale, axis));
  const std::int64_t length = out.size(axis);
  const std::int64_t inner = c10::multiply_integers(out.sizes().slice(axis + 1));
  const std::int64_t blocks = 2 * mxscale.size(axis);
  const MutableMatrix y = mutable_rows_of(out, inner == 1 ? length : inner);
  const Codes codes{dense.const_data_ptr(), code, y.rows, y.columns};
  const std::int64_t height = inner == 1 ? y.rows : length;
  for_each_job(
      kernel_context(), y.rows / height, kQuantizeCycles * static_cast<double>(height * y.columns),
      [&](std::int64_t i, const Context& where) {
        const Grid grid = inner == 1 ? Grid{scales.data(), blocks, 1, {1, kMxBlock}}
                                     : Grid{&scales[i * blocks * inner], inner, 1, {kMxBlock, 1}};
        dequantize(codes.band(i * height, height), {grid},
                   y.block(i * height, 0, height, y.columns), where);
      });
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_dynamic_mx_quant", .lacks = "max_low_bound"},
    {.name = "npu::npu_dynamic_mx_quant_with_dual_axis"},
    {.name = "npu::npu_grouped_dynamic_mx_quant"},
    {.name = "npu::npu_dynamic_block_mx_quant"},
    {.name = "npu::npu_anti_mx_quant"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode=\"rint\", "
      "int dst_type=296, int block_size=32, int? scale_alg=0, float dst_type_max=0.0, "
      "float max_low_bound=0.0) -> (Tensor, Tensor)",
      on_any_device(TORCH_FN(dynamic_mx_quant)));
  m.def(
      "npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode=\"rint\", "
      "int dst_type=296, int scale_alg=0, float? dst_type_max=0.0) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(dynamic_mx_quant_with_dual_axis)));
  m.def(
      "npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str round_mode=\"rint\", "
      "int dst_type=23, int blocksize=32, int? scale_alg=0, float? dst_type_max=0.0) "
      "-> (Tensor, Tensor)",
      on_any_device(TORCH_FN(grouped_dynamic_mx_quant)));
  m.def(
      "npu_dynamic_block_mx_quant(Tensor input, *, str round_mode=\"rint\", int dst_type=296, "
      "int scale_alg=0, float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(dynamic_block_mx_quant)));
  m.def(
      "npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int? axis=-1, int? dst_type=15, "
      "int? src_type=292) -> Tensor",
      on_any_device(TORCH_FN(anti_mx_quant)));
}

}  // namespace foothill::npu::mx_quant_ops
