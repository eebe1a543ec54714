// The public matmul: checks, and the epilogue's arrays.

#include "foothill/matmul.h"

#include <algorithm>
#include <cstring>

#include "kernels/gemm/nest.h"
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

/// A vector of an epilogue as T, dense, and readable to the end of its last line.
template <class T>
class DenseVector {
 public:
  DenseVector(const KernelTable& table, const Vector& vector, std::int64_t count)
      : data_(static_cast<const T*>(vector.data)),
        copy_(!vector || (vector.dtype == kType && vector.stride == 1 && count % kLineWords == 0)
                  ? 0
                  : round_up(count, kLineWords) * kWordBytes) {
    T* copy = copy_.data<T>();
    if (copy == nullptr) return;
    gather(table, vector, count, kType, copy);
    std::fill(copy + count, copy + round_up(count, kLineWords), T{});
    data_ = copy;
  }

  const T* data() const { return data_; }

 private:
  static constexpr DType kType = std::is_integral_v<T> ? DType::kInt32 : DType::kFloat32;
  const T* data_;
  Scratch copy_;
};

/// With no depth, every sum is 0.
void finish_zeros(Output output) {
  const std::int64_t size =
      std::max(output.matrix.rows, round_up(output.matrix.columns, kLineWords));
  const Scratch zeros(size * kWordBytes);
  std::memset(zeros.data(), 0, size * kWordBytes);
  output.row_excess = zeros.data<std::int32_t>();
  output.finish(output, {zeros.data(), 0, output.matrix.rows, output.matrix.columns});
}

void multiply(const Matrix& left_view, const Matrix& right, Panels packed_right,
              const MutableMatrix& out, const Epilogue& epilogue, const Context& context) {
  const Matrix left = checked_view("matmul", "left", left_view);
  check_operands(left, right, checked_view("matmul", "out", out));
  check_epilogue(epilogue, left.dtype, out.dtype);
  const KernelTable& table = kernel_table(context.isa);
  if (out.rows == 0 || out.columns == 0) return;

  const DenseVector<std::int32_t> integer_bias(table, epilogue.integer_bias, out.columns);
  const DenseVector<float> column_scale(table, epilogue.column_scale, out.columns);
  const DenseVector<float> row_scale(table, epilogue.row_scale, out.rows);
  const DenseVector<float> bias(table, epilogue.bias, out.columns);
  const Output output{.finish = table.gemm.choose_finish(!is_float(left.dtype), out.dtype),
                      .matrix = {out.data, out.dtype, out.rows, out.columns, out.row_stride},
                      .integer_bias = integer_bias.data(),
                      .column_scale = column_scale.data(),
                      .row_scale = row_scale.data(),
                      .bias = bias.data(),
                      .activation = epilogue.activation};
  if (left.columns == 0) return finish_zeros(output);
  run_product(table.gemm.family(left.dtype, right.dtype), {left, right, packed_right, output},
              context);
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& matrix, const Context& context)
    : shape_{nullptr, matrix.dtype, matrix.rows, matrix.columns} {
  const Matrix view = checked_view("PackedMatrix", "matrix", matrix);
  require(view.dtype == DType::kInt8, "PackedMatrix: matrix must be int8, but got ",
          name(view.dtype));
  require(view.rows <= kMaxIntegerDepth, "PackedMatrix: matrix must have at most ",
          kMaxIntegerDepth, " rows, but got ", view.rows);
  const Microkernel& kernel = kernel_table(context.isa).gemm.by_int8.streaming;
  panel_stride_ = ceil_div(view.rows, kernel.line_depth) * kSquareBytes;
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
  multiply(left, checked_view("matmul", "right", right), {}, out, epilogue, context);
}

void matmul(const Matrix& left, const PackedMatrix& right, const MutableMatrix& out,
            const Epilogue& epilogue, const Context& context) {
  multiply(left, right.shape_, {right.panels_.get(), right.panel_stride_}, out, epilogue, context);
}

}  // namespace foothill
