// The public matmul and its checks.

#include "foothill/matmul.h"

#include <algorithm>
#include <cstring>

#include "kernels/gemm/narrow_products.h"
#include "kernels/gemm/nest.h"
#include "kernels/gemm/output.h"
#include "kernels/gemm/series.h"
#include "kernels/table.h"
#include "kernels/views.h"
#include "support/check.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

bool is_small_integer(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kInt4; }

void check_operands(const Matrix& left, const Matrix& right, const Matrix& out) {
  const bool integers = is_small_integer(left.dtype) && is_small_integer(right.dtype);
  require(integers || (is_float(left.dtype) && left.dtype == right.dtype),
          "matmul: left and right must be int8 or int4, or share a float type, but got ",
          name(left.dtype), " and ", name(right.dtype));
  require(left.columns == right.rows, "matmul: right must have ", left.columns,
          " rows, as left has columns, but got ", right.rows);
  require(!integers || left.columns <= kMaxIntegerDepth, "matmul: left must have at most ",
          kMaxIntegerDepth, " columns, so that integer sums fit, but got ", left.columns);
  require(out.rows == left.rows && out.columns == right.columns, "matmul: out must be ", left.rows,
          " x ", right.columns, ", but got ", out.rows, " x ", out.columns);
  require(out.column_stride == 1, "matmul: out must have a column stride of 1, but got ",
          out.column_stride);
  require(out.rows <= 1 || out.row_stride >= out.columns, "matmul: out must have a row stride of ",
          "at least ", out.columns, ", but got ", out.row_stride);
  require(
      is_float(out.dtype) || out.dtype == DType::kInt8 || (integers && out.dtype == DType::kInt32),
      "matmul: out must have a float type or be int8, or int32 for integer operands, but got ",
      name(out.dtype));
}

void check_epilogue(const Epilogue& epilogue, DType left, DType out) {
  const auto check_float = [&](const char* argument, const Vector& vector) {
    require(!vector || is_float(vector.dtype), "matmul: ", argument,
            " must have a float type, but got ", name(vector.dtype));
    require(!vector || out != DType::kInt32, "matmul: an int32 out takes no ", argument);
  };
  check_float("column_scale", epilogue.column_scale);
  check_float("row_scale", epilogue.row_scale);
  check_float("bias", epilogue.bias);
  require(epilogue.activation == Activation::kNone || out != DType::kInt32,
          "matmul: an int32 out takes no activation");
  if (!epilogue.integer_bias) return;
  require(epilogue.integer_bias.dtype == DType::kInt32,
          "matmul: integer_bias must be int32, but got ", name(epilogue.integer_bias.dtype));
  require(!is_float(left), "matmul: integer_bias needs integer operands, but got ", name(left));
}

void check_addend(const Matrix& addend, const Matrix& out) {
  if (addend.data == nullptr) return;
  require(is_float(out.dtype) && addend.dtype == out.dtype,
          "matmul: addend and out must share a float type, but got ", name(addend.dtype), " and ",
          name(out.dtype));
  require(addend.rows == out.rows && addend.columns == out.columns, "matmul: addend must be ",
          out.rows, " x ", out.columns, ", but got ", addend.rows, " x ", addend.columns);
  require(addend.column_stride == 1, "matmul: addend must have a column stride of 1, but got ",
          addend.column_stride);
}

/// A single column of floats is read as one, and not as many short rows.
Matrix along_the_depth(Matrix right) {
  if (is_float(right.dtype) && right.columns == 1 && right.row_stride == 1) {
    right.column_stride = right.rows;
  }
  return right;
}

/// With no depth, every sum is 0.
void finish_zeros(Output output) {
  const std::int64_t size =
      std::max(output.matrix.rows, round_up(output.matrix.columns, kColumnPadding));
  const Scratch zeros(size * kWordBytes);
  std::memset(zeros.data(), 0, size * kWordBytes);
  output.row_excess = zeros.data<std::int32_t>();
  output.finish(output, {zeros.data(), 0, output.matrix.rows, output.matrix.columns});
}

void multiply(const Matrix& left_view, const Matrix& right, Panels packed_right,
              const MutableMatrix& out, const Epilogue& epilogue, const Context& context,
              const Matrix& next_right = {}) {
  const Matrix left = checked_view("matmul", "left", left_view);
  check_operands(left, right, checked_view("matmul", "out", out));
  check_epilogue(epilogue, left.dtype, out.dtype);
  check_addend(epilogue.addend, out);
  const KernelTable& table = kernel_table(context.isa);
  if (out.rows == 0 || out.columns == 0) return;

  const PreparedOutput output(table, !is_float(left.dtype), out, epilogue);
  if (left.columns == 0) return finish_zeros(output.get());
  const Product product{.left = left,
                        .right = along_the_depth(right),
                        .packed_right = packed_right,
                        .output = output.get(),
                        .next_right = next_right};
  if (is_float(left.dtype) && packed_right.data == nullptr) {
    return run_float_product(table.gemm, product, context);
  }
  run_product(table.gemm.family(left.dtype, right.dtype), product, context);
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& matrix, const Context& context)
    : shape_{nullptr, matrix.dtype, matrix.rows, matrix.columns}, isa_(context.isa) {
  const Matrix view = checked_view("PackedMatrix", "matrix", matrix);
  const bool floats = is_float(view.dtype);
  require(floats || view.dtype == DType::kInt8,
          "PackedMatrix: matrix must be int8 or have a float type, but got ", name(view.dtype));
  require(floats || view.rows <= kMaxIntegerDepth,
          "PackedMatrix: an int8 matrix must have at most ", kMaxIntegerDepth, " rows, but got ",
          view.rows);
  const GemmFamily& family = kernel_table(context.isa).gemm.family(view.dtype, view.dtype);
  const Microkernel& kernel = floats ? family.tiled : family.streaming;
  panel_stride_ = right_stride(kernel, view.rows) / (floats ? 1 : kernel.planes);
  if (view.data == nullptr) return;
  panels_ =
      allocate_aligned(round_up(view.columns, kColumnPadding) / kPanelColumns * panel_stride_);

  constexpr std::int64_t kColumns = 256;
  for_each_range(
      context, ceil_div(view.columns, kColumns), static_cast<double>(kColumns * view.rows) / 4,
      [&](std::int64_t from, std::int64_t to) {
        for (std::int64_t column = from * kColumns; column < to * kColumns; column += kColumns) {
          kernel.pack_right(
              view.block(0, column, view.rows, std::min(kColumns, view.columns - column)),
              {panels_.get() + column / kPanelColumns * panel_stride_, panel_stride_});
        }
      });
}

void matmul(const Matrix& left, const Matrix& right, const MutableMatrix& out,
            const Epilogue& epilogue, const Context& context) {
  matmul_before({}, left, right, out, epilogue, context);
}

void matmul_before(const Matrix& next_right, const Matrix& left, const Matrix& right,
                   const MutableMatrix& out, const Epilogue& epilogue, const Context& context) {
  multiply(left, checked_view("matmul", "right", right), {}, out, epilogue, context, next_right);
}

void matmul(const Matrix& left, const PackedMatrix& right, const MutableMatrix& out,
            const Epilogue& epilogue, const Context& context) {
  require(context.isa == right.isa_, "matmul: right must be packed for the tier in use, ",
          name(context.isa), ", but was packed for ", name(right.isa_));
  multiply(left, right.shape_, {right.panels_.get(), right.panel_stride_}, out, epilogue, context);
}

}  // namespace foothill
