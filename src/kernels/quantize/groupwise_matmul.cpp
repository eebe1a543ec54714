#include "kernels/quantize/groupwise_matmul.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "foothill/matmul.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

struct Tile {
  std::int64_t row;
  std::int64_t column;
  std::int64_t height;
  std::int64_t width;
};

/// Computes tiles of the output on one thread, a group at a time.
class TileMultiplier {
 public:
  TileMultiplier(const Matrix& left, const Matrix& right, const GroupScaling& scaling,
                 BlockShape largest, Isa isa)
      : left_(left),
        right_(right),
        scaling_(scaling),
        serial_{isa},
        table_(kernel_table(isa)),
        sums_(bytes(DType::kInt32, (largest.rows + 1) * largest.columns)),
        totals_(bytes(DType::kFloat32, largest.rows * largest.columns)),
        extended_(scaling.left_zero == 0 ? 0 : (largest.rows + 1) * scaling.depth),
        ones_(scaling.right_zero ? scaling.depth : 0, 1),
        row_sums_(largest.rows) {}

  void run(const Tile& tile, const MutableMatrix& out) {
    auto* totals = totals_.data<float>();
    std::fill_n(totals, tile.height * tile.width, 0.0F);
    for (std::int64_t first = 0; first < left_.columns; first += scaling_.depth) {
      add_group(tile, first, smaller(scaling_.depth, left_.columns - first));
    }
    const QuantizeTable& steps = table_.quantize;
    for (std::int64_t row = tile.row; row < tile.row + tile.height; ++row, totals += tile.width) {
      steps.rescale(totals, tile.width, factors(scaling_.offset, row, tile, offsets_),
                    factors(scaling_.row_scale, row, tile, scales_), totals);
      if (scaling_.bias) {
        steps.rescale(totals, tile.width, factors(scaling_.bias, row, tile, offsets_), {}, totals);
      }
      table_.convert(totals, DType::kFloat32, out.at(row, tile.column), out.dtype, tile.width);
    }
  }

 private:
  Factors factors(const Grid& grid, std::int64_t row, const Tile& tile, PieceBuffer& buffer) const {
    return grid.piece(table_.quantize, row, tile.column, tile.width, buffer);
  }

  /// `rows` and then a row of left_zero, whose sums are what every other row has in excess.
  Matrix with_zero_row(const Matrix& rows) const {
    const MutableMatrix copy{extended_.data(), DType::kInt8, rows.rows + 1, rows.columns};
    for (std::int64_t row = 0; row < rows.rows; ++row) {
      std::memcpy(copy.at(row, 0), rows.at(row, 0), rows.columns);
    }
    std::memset(copy.at(rows.rows, 0), scaling_.left_zero, rows.columns);
    return copy;
  }

  void add_group(const Tile& tile, std::int64_t first, std::int64_t depth) {
    Matrix rows = left_.block(tile.row, first, tile.height, depth);
    if (scaling_.right_zero) {
      matmul(rows, {ones_.data(), DType::kInt8, depth, 1},
             {row_sums_.data(), DType::kFloat32, tile.height, 1}, {}, serial_);
    }
    auto* sums = sums_.data<std::int32_t>();
    GroupTerm term{.offset = factors(scaling_.right_zero, first, tile, offsets_),
                   .scale = factors(scaling_.right_scale, first, tile, scales_)};
    if (scaling_.left_zero != 0) {
      rows = with_zero_row(rows);
      term.excess = sums + tile.height * tile.width;
    }
    matmul(rows, right_.block(first, tile.column, depth, tile.width),
           {sums, DType::kInt32, rows.rows, tile.width}, {}, serial_);
    for (std::int64_t i = 0; i < tile.height; ++i) {
      term.row_sum = row_sums_[i] - static_cast<float>(scaling_.left_zero * depth);
      if (scaling_.left_scale) term.row_scale = *scaling_.left_scale.at(tile.row + i, first);
      table_.quantize.accumulate(sums + i * tile.width, tile.width, term,
                                 totals_.data<float>() + i * tile.width);
    }
  }

  const Matrix& left_;
  const Matrix& right_;
  const GroupScaling& scaling_;
  const Context serial_;
  const KernelTable& table_;
  Scratch sums_, totals_, extended_;
  std::vector<std::int8_t> ones_;
  std::vector<float> row_sums_;
  PieceBuffer scales_, offsets_;
};

}  // namespace

void groupwise_matmul(const Matrix& left, const Matrix& right, const GroupScaling& scaling,
                      const MutableMatrix& out, const Context& context) {
  if (out.rows == 0 || out.columns == 0) return;
  // A tile's sums and totals stay in the L2 cache. With few rows it is as wide as the threads
  // allow, since long rows of weights are read faster.
  const std::int64_t height = ceil_div(out.rows, ceil_div(out.rows, 128));
  const std::int64_t share = piece_size(out.columns, context.threads, 64);
  const std::int64_t width = smaller(height <= 8 ? 2048 : height <= 32 ? 1024 : 256, share);
  const std::int64_t per_column = ceil_div(out.rows, height);
  const double cycles = static_cast<double>(left.columns * width * (height + 8)) / 32;
  for_each_range(context, per_column * ceil_div(out.columns, width), cycles,
                 [&](std::int64_t begin, std::int64_t end) {
                   TileMultiplier multiplier(left, right, scaling, {height, width}, context.isa);
                   for (std::int64_t i = begin; i < end; ++i) {
                     const std::int64_t row = i % per_column * height;
                     const std::int64_t column = i / per_column * width;
                     multiplier.run({row, column, smaller(height, out.rows - row),
                                     smaller(width, out.columns - column)},
                                    out);
                   }
                 });
}

}  // namespace foothill
