#include "kernels/quantize/decoding_matmul.h"

#include <algorithm>

#include "kernels/quantize/quantize.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// A part of an operand, dequantised in the order in which it is stored.
class Decoded {
 public:
  Decoded(const ScaledCodes& operand, std::int64_t row, std::int64_t column, std::int64_t height,
          std::int64_t width, DType dtype, const Context& context)
      : memory_(bytes(dtype, height * width)) {
    if (operand.transposed) {
      std::swap(row, column);
      std::swap(height, width);
    }
    const Codes& all = operand.codes;
    const MutableMatrix stored{memory_.data(), dtype, height, width};
    dequantize({all.at(row, column), all.code, height, width, all.row_bytes},
               {.scale = operand.scale, .first_row = row, .first_column = column}, stored, context);
    matrix_ = operand.transposed ? stored.transposed() : stored;
  }

  const Matrix& matrix() const { return matrix_; }

 private:
  Scratch memory_;
  Matrix matrix_;
};

/// How many lines of `line_bytes` to decode at once.
std::int64_t lines_within(std::int64_t budget, std::int64_t line_bytes, std::int64_t max_lines) {
  constexpr std::int64_t kStep = 32;
  return std::clamp(round_down(budget / larger(line_bytes, 1), kStep), kStep, max_lines);
}

Vector from(Vector vector, std::int64_t first) {
  if (!vector) return vector;
  const std::int64_t skipped = bytes(vector.dtype, first * vector.stride);
  return {static_cast<const std::byte*>(vector.data) + skipped, vector.dtype, vector.stride};
}

}  // namespace

void decoding_matmul(const Matrix& left, const ScaledCodes& right, const MutableMatrix& out,
                     const Epilogue& epilogue, const Context& context) {
  const std::int64_t depth = left.columns;
  // With few rows there is little to repack for each panel, so it may as well stay in the cache.
  const bool narrow = out.rows <= 16 && right.transposed;
  const std::int64_t panel =
      lines_within(narrow ? 256 << 10 : 4 << 20, bytes(left.dtype, depth), 256);
  const double cycles = static_cast<double>(depth * smaller(panel, out.columns)) *
                        (kQuantizeCycles + static_cast<double>(out.rows) / 32);
  const auto multiply_panel = [&](std::int64_t index, const Context& where) {
    const std::int64_t column = index * panel;
    const std::int64_t width = smaller(panel, out.columns - column);
    const Decoded columns(right, 0, column, depth, width, left.dtype, where);
    Epilogue finish = epilogue;
    finish.column_scale = from(epilogue.column_scale, column);
    finish.bias = from(epilogue.bias, column);
    matmul(left, columns.matrix(), out.block(0, column, out.rows, width), finish, where);
  };
  for_each_job(context, ceil_div(out.columns, panel), cycles, multiply_panel);
}

void decoding_matmul(const ScaledCodes& left, const ScaledCodes& right, DType working,
                     const MutableMatrix& out, const Epilogue& epilogue, const Context& context) {
  const std::int64_t depth = left.columns();
  const std::int64_t slab = lines_within(16 << 20, bytes(working, depth), 2048);
  for (std::int64_t row = 0; row < out.rows; row += slab) {
    const std::int64_t height = smaller(slab, out.rows - row);
    const Decoded rows(left, row, 0, height, depth, working, context);
    Epilogue finish = epilogue;
    finish.row_scale = from(epilogue.row_scale, row);
    decoding_matmul(rows.matrix(), right, out.block(row, 0, height, out.columns), finish, context);
  }
}

}  // namespace foothill
