// Quantising with a float32 scale for each block of a matrix.

#include <torch/library.h>

#include <algorithm>
#include <limits>
#include <string_view>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "support/parallel.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::block_quant_ops {
namespace {

using Result = std::tuple<at::Tensor, at::Tensor>;

struct BlockRule {
  Code code;
  float largest;
  BlockShape block;
  float least_scale = 0;
  float most_scale = std::numeric_limits<float>::infinity();
};

BlockRule checked_rule(const Call& check, const at::Tensor& x, double min_scale,
                       std::string_view round_mode, Code code, BlockShape block,
                       double dst_type_max) {
  check.require(x.dim() == 2 || x.dim() == 3, "x must be 2 or 3 dimensional, but got shape ",
                x.sym_sizes());
  check.check_tensor("x", x, {at::kHalf, at::kBFloat16});
  check.require(min_scale >= 0, "min_scale must be at least 0, but got ", min_scale);
  check_round_mode(check, round_mode, code);
  check.require(block.rows == 1 || block.rows == 128 || block.rows == 256 || block.rows == 512,
                "row_block_size must be 1, 128, 256 or 512, but got ", block.rows);
  check.require(block.columns > 0 && block.columns <= 256 && block.columns % 64 == 0,
                "col_block_size must be 64, 128, 192 or 256, but got ", block.columns);
  if (block.rows != 1 || block.columns != 128)
    check.require_chip(Chips::kOnly950, "a block other than 1 x 128");
  return {code, checked_largest(check, code, dst_type_max), block};
}

/// The outputs, with `scale_rows` rows of scales for each matrix.
Result new_result(const Call& check, const at::Tensor& x, const BlockRule& rule,
                  const c10::SymInt& scale_rows) {
  c10::SymDimVector shape(x.sym_sizes());
  shape[shape.size() - 2] = scale_rows;
  shape.back() = (shape.back() + (rule.block.columns - 1)) / rule.block.columns;
  return {new_codes(check, x, rule.code), new_output(shape, at::kFloat, x)};
}

/// Blocks start anew in each group. The scales of group g start at row `first / block.rows + g`.
void quantize_groups(const at::Tensor& x, const BlockRule& rule, const std::vector<Band>& groups,
                     const Result& result) {
  const at::Tensor& scale = std::get<1>(result);
  auto* scales = output_data<float>(scale);
  std::fill_n(scales, scale.numel(), 0.0F);
  if (x.numel() == 0) return;
  const at::Tensor dense = x.contiguous();
  const Matrix all = rows_of(dense, x.size(-1));
  const MutableCodes y{output_data(std::get<0>(result)), rule.code, all.rows, all.columns};
  const std::int64_t width = scale.size(-1);
  const std::int64_t jobs = all.rows / x.size(-2) * std::ssize(groups);
  const auto quantize_group = [&](std::int64_t job, const Context& where) {
    const std::int64_t matrix = job / std::ssize(groups);
    const std::int64_t index = job % std::ssize(groups);
    const Band group = groups[index];
    float* first =
        scales + (matrix * scale.size(-2) + group.first / rule.block.rows + index) * width;
    const auto choose = [&](const MeasuredBlocks& blocks) {
      float* next = first + blocks.row * width + blocks.first_column;
      for (float& value : blocks.highest) {
        *next = std::min(std::max(value / rule.largest, rule.least_scale), rule.most_scale);
        value = divisor_for(*next++);
      }
    };
    const std::int64_t row = matrix * x.size(-2) + group.first;
    quantize_blocks({all.block(row, 0, group.count, all.columns)}, {rule.block, choose},
                    y.band(row, group.count), where);
  };
  for_each_job(kernel_context(), jobs, kQuantizeCycles * static_cast<double>(x.numel()) / jobs,
               quantize_group);
}

Result dynamic_block_quant(const at::Tensor& x, double min_scale, std::string_view round_mode,
                           std::int64_t dst_type, std::int64_t row_block_size,
                           std::int64_t col_block_size, double dst_type_max) {
  using enum Code;
  const Call check("npu_dynamic_block_quant", "x", x);
  const Code code = checked_code(check, "dst_type", dst_type, {kInt8, kE4M3, kE5M2, kHiFloat8});
  BlockRule rule = checked_rule(check, x, min_scale, round_mode, code,
                                {row_block_size, col_block_size}, dst_type_max);
  rule.least_scale = static_cast<float>(min_scale);
  Result result =
      new_result(check, x, rule, (x.sym_size(-2) + (row_block_size - 1)) / row_block_size);
  if (!x.is_meta()) quantize_groups(x, rule, {{0, x.size(-2)}}, result);
  return result;
}

Result grouped_dynamic_block_quant(const at::Tensor& x, const at::Tensor& group_list,
                                   double min_scale, std::string_view round_mode,
                                   std::int64_t dst_type, std::int64_t row_block_size,
                                   std::int64_t col_block_size, std::int64_t group_list_type,
                                   double dst_type_max) {
  using enum Code;
  const Call check("npu_grouped_dynamic_block_quant", "x", x);
  const Code code = checked_code(check, "dst_type", dst_type, {kE4M3, kE5M2, kHiFloat8});
  BlockRule rule = checked_rule(check, x, min_scale, round_mode, code,
                                {row_block_size, col_block_size}, dst_type_max);
  // Upstream's formula for this operator bounds the scale from above.
  if (min_scale > 0) rule.most_scale = 1 / static_cast<float>(min_scale);
  check.require(group_list_type == 0, "group_list_type must be 0, but got ", group_list_type);
  check_group_ends(check, "group_list", group_list);
  Result result =
      new_result(check, x, rule, x.sym_size(-2) / row_block_size + group_list.sym_size(0));
  if (x.is_meta()) return result;
  quantize_groups(x, rule, checked_groups(check, "group_list", group_list, x.size(-2)), result);
  return result;
}

const Entries kEntries{
    {.name = "npu::npu_dynamic_block_quant", .limits = "round_mode 'hybrid'"},
    {.name = "npu::npu_grouped_dynamic_block_quant", .limits = "round_mode 'hybrid'"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode=\"rint\", "
      "int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) "
      "-> (Tensor y, Tensor scale)",
      on_any_device(TORCH_FN(dynamic_block_quant)));
  m.def(
      "npu_grouped_dynamic_block_quant(Tensor x, Tensor group_list, *, float min_scale=0.0, "
      "str round_mode=\"rint\", int dst_type=291, int row_block_size=1, int col_block_size=128, "
      "int group_list_type=0, float dst_type_max=0.0) -> (Tensor, Tensor)",
      on_any_device(TORCH_FN(grouped_dynamic_block_quant)));
}

}  // namespace foothill::npu::block_quant_ops
