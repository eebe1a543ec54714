#include "kernels/rowwise/activation.h"

#include "kernels/table.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// Calls `body(row, column, count)` on pieces that cover a grid, so that threads can share even a
/// single long row.
template <class Body>
void for_each_piece(const Context& context, std::int64_t rows, std::int64_t columns,
                    const Body& body) {
  constexpr std::int64_t kPiece = 8192;
  const std::int64_t per_row = ceil_div(columns, kPiece);
  const double cycles = 20 + static_cast<double>(smaller(columns, kPiece));
  for_each_range(context, rows * per_row, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t piece = begin; piece < end; ++piece) {
      const std::int64_t column = piece % per_row * kPiece;
      body(piece / per_row, column, smaller(kPiece, columns - column));
    }
  });
}

}  // namespace

void activate(ActivationKind kind, const Matrix& x, void* out, const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const MutableMatrix y{out, x.dtype, x.rows, x.columns};
  for_each_piece(context, x.rows, x.columns, [&](auto row, auto column, auto count) {
    steps.activate(kind, x.dtype, x.at(row, column), y.at(row, column), count);
  });
}

void activate_backward(ActivationKind kind, const Matrix& x, const void* dy, void* dx,
                       const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const Matrix in{dy, x.dtype, x.rows, x.columns};
  const MutableMatrix out{dx, x.dtype, x.rows, x.columns};
  for_each_piece(context, x.rows, x.columns, [&](auto row, auto column, auto count) {
    steps.differentiate(kind, x.dtype, x.at(row, column), in.at(row, column), out.at(row, column),
                        count);
  });
}

void swiglu(const Matrix& x, void* out, const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const std::int64_t half = x.columns / 2;
  const MutableMatrix y{out, x.dtype, x.rows, half};
  for_each_piece(context, x.rows, half, [&](auto row, auto column, auto count) {
    steps.swiglu(x.dtype, x.at(row, column), x.at(row, half + column), y.at(row, column), count);
  });
}

void swiglu_backward(const Matrix& x, const void* dy, void* dx, const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const std::int64_t half = x.columns / 2;
  const Matrix in{dy, x.dtype, x.rows, half};
  const MutableMatrix out{dx, x.dtype, x.rows, x.columns};
  for_each_piece(context, x.rows, half, [&](auto row, auto column, auto count) {
    steps.swiglu_backward(x.dtype, x.at(row, column), x.at(row, half + column), in.at(row, column),
                          out.at(row, column), out.at(row, half + column), count);
  });
}

}  // namespace foothill
