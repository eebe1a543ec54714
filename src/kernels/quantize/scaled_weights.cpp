#include "kernels/quantize/scaled_weights.h"

#include "kernels/gemm/nest.h"
#include "kernels/gemm/output.h"
#include "kernels/quantize/decoding_matmul.h"
#include "kernels/quantize/factor_block.h"
#include "kernels/quantize/streamed_weights.h"

namespace foothill {
namespace {

/// With more rows, the GEMM repays rounding the weights to `dtype` and packing them. That is the
/// sooner, the faster it multiplies that type.
std::int64_t max_streamed_rows(const GemmTable& gemm, DType dtype, Code code) {
  const Microkernel& tiled = gemm.family(dtype, dtype).tiled;
  const Microkernel& floats = gemm.float32.tiled;
  const std::int64_t rows = tiled.speed > 2 * floats.speed         ? 10
                            : tiled.line_depth > floats.line_depth ? 24
                                                                   : 96;
  return is_integer(code) ? rows : 2 * rows;
}

Matrix decode_block(const KernelTable& table, const ScaledWeights& weights, std::int64_t row,
                    std::int64_t column, const MutableMatrix& spare) {
  MutableMatrix out = spare;
  if (weights.values.column_stride != 1) {
    out = MutableMatrix{spare.data, spare.dtype, spare.columns, spare.rows}.transposed();
  }
  FactorBlock factors(table, weights, {1, out.columns});
  for (std::int64_t done = 0; done < out.rows;) {
    const std::int64_t group = (row + done) / weights.group_size;
    const std::int64_t rows = smaller((group + 1) * weights.group_size - row, out.rows) - done;
    factors.read(group, 1, column, out.columns);
    table.weights.dequantize(weights.values.block(row + done, column, rows, out.columns),
                             factors.offsets(), factors.scales(),
                             out.block(done, 0, rows, out.columns));
    done += rows;
  }
  return out;
}

}  // namespace

void matmul_scaled(const Matrix& left_view, const ScaledWeights& right, const MutableMatrix& out,
                   const Epilogue& epilogue, const Context& context) {
  if (out.rows == 0 || out.columns == 0) return;
  if (left_view.columns == 0) {
    return matmul(left_view, {nullptr, left_view.dtype, 0, out.columns}, out, epilogue, context);
  }
  const KernelTable& table = kernel_table(context.isa);
  const Matrix left = checked_view("matmul_scaled", "left", left_view);
  ScaledWeights weights = right;
  weights.values = checked_view("matmul_scaled", "right", right.values);
  const bool streams = left.rows <= max_streamed_rows(table.gemm, left.dtype, weights.code) &&
                       (weights.group_size >= left.columns || weights.group_size % kRunCodes == 0);
  if (!streams && (!is_integer(weights.code) || left.dtype == DType::kFloat32)) {
    return multiply_by_panels(left, weights, out, epilogue, context);
  }
  const PreparedOutput output(table, false, out, epilogue);
  if (streams) return multiply_streamed(left, weights, output.get(), context);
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
