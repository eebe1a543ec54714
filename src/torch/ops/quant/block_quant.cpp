// Quantising with a float32 scale for each block of a matrix.

#include "kernels/quantize/scales.h"
#include "support/parallel.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::block_quant_ops {
namespace {

using enum Code;

struct BlockQuantizer {
  const Call& call;
  const Code code;
  const Tensor x = call.tensor("x");
  const BlockShape block{call.mode("row_block_size", {1, 128, 256, 512}),
                         call.mode("col_block_size", {64, 128, 192, 256})};
  const float largest = checked_largest(call, code);
  float min_scale = call.single("min_scale");
  float max_scale = std::numeric_limits<float>::infinity();

  BlockQuantizer(const Call& call, std::initializer_list<Code> allowed)
      : call(call), code(code_argument(call, "dst_type", allowed)) {
    call.require(x.dim() == 2 || x.dim() == 3, "x must be 2 or 3 dimensional, but got shape ",
                 x.sym_sizes());
    call.check_tensor("x", x, kHalves);
    call.require(min_scale >= 0, "min_scale must be at least 0, but got ", min_scale);
    check_round_mode(call, code);
    const bool usual = block.rows == 1 && block.columns == 128;
    if (!usual) call.require_chip(Chips::kOnly950, "a block other than 1 x 128");
  }

  /// Blocks start anew in each group. The scales of group g start at row `first / block.rows + g`.
  Results run(const c10::SymInt& scale_rows) const {
    const c10::SymInt scale_columns = count_blocks(x.sym_size(-1), block.columns);
    const Tensor codes = new_codes(call, x, code);
    const Tensor scale = call.empty(replace_last(x, 2, {scale_rows, scale_columns}), at::kFloat);
    if (!call.has_values()) return {codes, scale};

    const std::vector<Band> groups =
        row_groups(call, "group_list", Grouping::kEnds, x.size(-2), /*all_rows=*/true);
    auto* scales = output_data<float>(scale);
    std::fill_n(scales, scale.numel(), 0.0F);
    if (x.numel() == 0) return {codes, scale};
    const Tensor dense = x.contiguous();
    const Matrix all = rows_of(dense, x.size(-1));
    const MutableCodes y{output_data(codes), code, all.rows, all.columns};
    const std::int64_t width = scale.size(-1);
    const std::int64_t jobs = all.rows / x.size(-2) * std::ssize(groups);
    const auto quantize_group = [&](std::int64_t job, const Context& where) {
      const std::int64_t matrix = job / std::ssize(groups), index = job % std::ssize(groups);
      const Band group = groups[index];
      float* first = scales + (matrix * scale.size(-2) + group.first / block.rows + index) * width;
      const auto choose = [&](const MeasuredBlocks& blocks) {
        float* next = first + blocks.row * width + blocks.first_column;
        for (float& value : blocks.highest) {
          *next = std::min(std::max(value / largest, min_scale), max_scale);
          value = divisor_for(*next++);
        }
      };
      const std::int64_t row = matrix * x.size(-2) + group.first;
      quantize_blocks({all.block(row, 0, group.count, all.columns)}, {block, choose},
                      y.band(row, group.count), where);
    };
    for_each_job(kernel_context(), jobs, kQuantizeCycles * static_cast<double>(x.numel()) / jobs,
                 quantize_group);
    return {codes, scale};
  }
};

Results dynamic_block_quant(const Call& call) {
  const BlockQuantizer in(call, {kInt8, kE4M3, kE5M2, kHiFloat8});
  return in.run(count_blocks(in.x.sym_size(-2), in.block.rows));
}

Results grouped_dynamic_block_quant(const Call& call) {
  BlockQuantizer in(call, {kE4M3, kE5M2, kHiFloat8});
  if (in.min_scale > 0) in.max_scale = 1 / std::exchange(in.min_scale, 0.0F);
  call.mode("group_list_type", {0});
  const Tensor ends = call.tensor("group_list", {at::kInt}, 1);
  return in.run(in.x.sym_size(-2) / in.block.rows + ends.sym_size(0));
}

const Operators kOperators{
    {.schema = "npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode='rint', "
               "int dst_type=1, int row_block_size=1, int col_block_size=128, "
               "float dst_type_max=0.0) -> (Tensor y, Tensor scale)",
     .run = dynamic_block_quant,
     .tuned = true,
     .limits = "`round_mode='hybrid'`",
     .notes = "`min_scale` is the least scale (inferred: the documented formula is for the "
              "reciprocal). The 950's block sizes are inferred from the grouped form."},
    {.schema = "npu_grouped_dynamic_block_quant(Tensor x, Tensor group_list, *, "
               "float min_scale=0.0, str round_mode='rint', int dst_type=291, "
               "int row_block_size=1, int col_block_size=128, int group_list_type=0, "
               "float dst_type_max=0.0) -> (Tensor, Tensor)",
     .run = grouped_dynamic_block_quant,
     .chips = Chips::kOnly950,
     .tuned = true,
     .limits = "`round_mode='hybrid'`",
     .notes = "As documented, `1 / min_scale` is the greatest scale. The scales of group `g` start "
              "at row `first_row // row_block_size + g`, with zeros between groups (inferred)."},
};

}  // namespace
}  // namespace foothill::npu::block_quant_ops
