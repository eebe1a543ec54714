#include "kernels/rowwise/activation.h"

#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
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

void gate_rows(Glu glu, const Matrix& x, void* out, void* activated, const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const std::int64_t half = x.columns / 2;
  const std::int64_t gate = glu.gate_first ? 0 : half, linear = half - gate;
  const MutableMatrix y{out, x.dtype, x.rows, half}, factors{activated, x.dtype, x.rows, half};
  for_each_piece(context, x.rows, half, [&](auto row, auto column, auto count) {
    steps.gate(glu.kind, {x.dtype, x.at(row, gate + column), x.at(row, linear + column)},
               y.at(row, column), activated != nullptr ? factors.at(row, column) : nullptr, count);
  });
}

void gate_rows_backward(Glu glu, const Matrix& x, const void* activated, const void* dy, void* dx,
                        const Context& context) {
  const ElementTable& steps = kernel_table(context.isa).element;
  const std::int64_t half = x.columns / 2;
  const std::int64_t gate = glu.gate_first ? 0 : half, linear = half - gate;
  const Matrix in{dy, x.dtype, x.rows, half}, factors{activated, x.dtype, x.rows, half};
  const MutableMatrix out{dx, x.dtype, x.rows, x.columns};
  for_each_piece(context, x.rows, half, [&](auto row, auto column, auto count) {
    steps.gate_backward(glu.kind, {x.dtype, x.at(row, gate + column), x.at(row, linear + column)},
                        activated != nullptr ? factors.at(row, column) : nullptr,
                        in.at(row, column), out.at(row, gate + column),
                        out.at(row, linear + column), count);
  });
}

void run_swiglu(const SwigluPipeline& pipeline, const Matrix& x, const Context& context) {
  using enum DType;
  const KernelTable& table = kernel_table(context.isa);
  const std::int64_t half = x.columns / 2;
  const double cycles = 200 + 1.5 * static_cast<double>(x.columns);
  for_each_range(context, x.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    const Scratch memory(bytes(kFloat32, (pipeline.interleaved ? 2 : 1) * x.columns));
    auto* const wide = memory.data<float>();
    float* const halves = pipeline.interleaved ? wide + x.columns : wide;
    const float* gate = halves + (pipeline.gate_first ? 0 : half);
    const float* linear = halves + (pipeline.gate_first ? half : 0);
    for (std::int64_t row = begin; row < end; ++row) {
      table.convert(x.at(row, 0), x.dtype, wide, kFloat32, x.columns);
      if (pipeline.prepare) pipeline.prepare(row, wide);
      if (pipeline.interleaved) table.element.deinterleave(kFloat32, wide, halves, half);
      if (pipeline.clipping) {
        table.element.gate_clipped(*pipeline.clipping, gate, linear, wide, half);
      } else {
        table.element.gate(ActivationKind::kSilu, {kFloat32, gate, linear}, wide, nullptr, half);
      }
      pipeline.consume(row, wide);
    }
  });
}

}  // namespace foothill
