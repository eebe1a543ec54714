#include "kernels/gemm/scaled_weights.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/gemm/nest.h"
#include "kernels/gemm/output.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// One group's scales and offsets for a run of columns, as floats, padded to whole lines.
class GroupFactors {
 public:
  GroupFactors(const KernelTable& table, const ScaledWeights& weights, std::int64_t max_columns)
      : table_(table),
        weights_(weights),
        room_(round_up(max_columns, kLineWords)),
        memory_(2 * room_ * kWordBytes) {
    std::fill_n(memory_.data<float>(), 2 * room_, 0.0F);
  }

  void read(std::int64_t group, std::int64_t column, std::int64_t columns) const {
    const auto read_row = [&](const Matrix& from, float* to) {
      gather(table_, {from.at(group, column), from.dtype, from.column_stride}, columns,
             DType::kFloat32, to);
    };
    read_row(weights_.scales, scales());
    if (offsets() != nullptr) read_row(weights_.offsets, offsets());
  }
  float* scales() const { return memory_.data<float>(); }
  float* offsets() const { return weights_.offsets.data != nullptr ? scales() + room_ : nullptr; }

 private:
  const KernelTable& table_;
  const ScaledWeights& weights_;
  std::int64_t room_;
  Scratch memory_;
};

Matrix decode_block(const KernelTable& table, const ScaledWeights& weights, std::int64_t row,
                    std::int64_t column, const MutableMatrix& spare) {
  MutableMatrix out = spare;
  if (weights.values.column_stride != 1) {
    out = MutableMatrix{spare.data, spare.dtype, spare.columns, spare.rows}.transposed();
  }
  const GroupFactors factors(table, weights, out.columns);
  for (std::int64_t done = 0; done < out.rows;) {
    const std::int64_t group = (row + done) / weights.group_size;
    const std::int64_t rows = smaller((group + 1) * weights.group_size - row, out.rows) - done;
    factors.read(group, column, out.columns);
    table.gemm.dequantize(weights.values.block(row + done, column, rows, out.columns),
                          factors.offsets(), factors.scales(),
                          out.block(done, 0, rows, out.columns));
    done += rows;
  }
  return out;
}

void multiply_few_rows(const KernelTable& table, const Matrix& left, const ScaledWeights& weights,
                       const Output& output, const Context& context) {
  const Microkernel& kernel = table.gemm.float_by_integers;
  const std::int64_t m = left.rows;
  const std::int64_t k = left.columns;
  const std::int64_t n = weights.values.columns;
  const std::int64_t groups = ceil_div(k, weights.group_size);
  const auto depth_of = [&](std::int64_t group) {
    return smaller(weights.group_size, k - group * weights.group_size);
  };

  // For this kernel, packed rows are plain floats.
  const Scratch packed(left_bytes(kernel, m, k));
  const Panels rows{packed.data(), left_stride(kernel, k)};
  kernel.pack_left(left, rows, nullptr);
  const auto part_of = [&](std::int64_t row, std::int64_t group) {
    return rows.data + row * rows.stride + group * weights.group_size * kWordBytes;
  };
  std::vector<float> left_sums(groups * m);
  for (std::int64_t i = 0; i < groups * m && weights.offsets.data != nullptr; ++i) {
    const auto* part = reinterpret_cast<const float*>(part_of(i % m, i / m));
    left_sums[i] = static_cast<float>(std::reduce(part, part + depth_of(i / m), 0.0));
  }

  // Contiguous rows are read a group at a time, in long runs. Contiguous columns are read to their
  // ends, so the kernel takes every group's scales, and only the offsets' part is added here.
  const bool by_group = weights.values.column_stride == 1;
  const int threads = useful_threads(context, product_cycles(kernel, m, k, n));
  const std::int64_t width =
      piece_size(n, round_up(ceil_div(n, by_group ? 6144 / m : 256), threads), 64);
  const std::int64_t scale_stride = width + kLineWords;
  run_workers(context, threads, ceil_div(n, width), [&](const auto& next) {
    const GroupFactors factors(table, weights, width);
    const Scratch memory((2 * m * width + (by_group ? 0 : groups * scale_stride)) * kWordBytes);
    auto* sums = memory.data<float>();
    float* totals = sums + m * width;
    float* all_scales = totals + m * width;
    while (const auto task = next()) {
      const std::int64_t column = *task * width;
      const std::int64_t columns = smaller(width, n - column);
      std::fill_n(sums, 2 * m * width, 0.0F);
      for (std::int64_t group = 0; group < groups; ++group) {
        factors.read(group, column, columns);
        if (by_group) {
          kernel.multiply({.left = {part_of(0, group), rows.stride},
                           .right = {},
                           .right_view = weights.values.block(group * weights.group_size, column,
                                                              depth_of(group), columns),
                           .depth = depth_of(group),
                           .sums = float_sums(sums, width, m, columns)});
        } else {
          std::copy_n(factors.scales(), width, all_scales + group * scale_stride);
        }
        for (std::int64_t row = 0; row < m && (by_group || factors.offsets() != nullptr); ++row) {
          table.gemm.add_group(sums + row * width, factors.offsets(), left_sums[group * m + row],
                               factors.scales(), totals + row * width, columns);
        }
      }
      if (!by_group) {
        kernel.multiply({.left = rows,
                         .right = {},
                         .right_view = weights.values.block(0, column, k, columns),
                         .depth = k,
                         .sums = float_sums(totals, width, m, columns),
                         .accumulate = true,
                         .scales = {all_scales, scale_stride, weights.group_size}});
      }
      Sums finished = float_sums(totals, width, m, columns);
      finished.column = column;
      output.finish(output, finished);
    }
  });
}

}  // namespace

void matmul_scaled(const Matrix& left_view, const ScaledWeights& right, const MutableMatrix& out,
                   const Epilogue& epilogue, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const Matrix left = checked_view("matmul_scaled", "left", left_view);
  ScaledWeights weights = right;
  weights.values = checked_view("matmul_scaled", "right", right.values);
  const PreparedOutput output(table, false, out, epilogue);
  if (left.rows <= kMaxUnroundedRows) {
    return multiply_few_rows(table, left, weights, output.get(), context);
  }
  run_product(table.gemm.family(left.dtype, left.dtype),
              {.left = left,
               .right = weights.values,
               .decode_right =
                   [&](std::int64_t row, std::int64_t column, const MutableMatrix& spare) {
                     return decode_block(table, weights, row, column, spare);
                   },
               .output = output.get()},
              context);
}

}  // namespace foothill
