#include "kernels/rowwise/softmax.h"

#include <cmath>

#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

using enum DType;

/// Writes the exponentials of a row of scores, and returns the factor that makes their sum 1.
float exponentiate_scores(const SoftmaxTable& steps, const Scores& scores, std::int64_t row,
                          float* out) {
  const Matrix& x = scores.x;
  FloatRow values{x.at(row, 0), x.dtype};
  if (scores.mask) {
    steps.mask(values, {scores.mask(row), scores.scale, scores.hidden}, x.columns, kFloat32, out);
    values = {out, kFloat32};
  }
  const double total = steps.exponentiate(values, steps.highest(values, x.columns), x.columns, out,
                                          x.at(smaller(row + 1, x.rows - 1), 0));
  return static_cast<float>(1 / total);
}

/// Calls `body(row, buffer)` for each row, with room for a row of float32.
template <class Body>
void for_each_buffered_row(const Matrix& x, const Context& context, const Body& body) {
  if (x.columns == 0) return;
  const double cycles = 80 + kSoftmaxCycles * static_cast<double>(x.columns);
  for_each_range(context, x.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    const Scratch buffer(bytes(kFloat32, x.columns));
    for (std::int64_t row = begin; row < end; ++row) body(row, buffer.data<float>());
  });
}

}  // namespace

void softmax_row(const SoftmaxTable& steps, FloatRow x, std::int64_t count, float* out) {
  const double total = steps.exponentiate(x, steps.highest(x, count), count, out, x.data);
  steps.rescale({out, kFloat32}, {.scale = static_cast<float>(1 / total)}, count, kFloat32, out);
}

void softmax(const Scores& scores, const MutableMatrix& out, const Context& context) {
  const SoftmaxTable& steps = kernel_table(context.isa).softmax;
  for_each_buffered_row(scores.x, context, [&](std::int64_t row, float* powers) {
    const float factor = exponentiate_scores(steps, scores, row, powers);
    steps.rescale({powers, kFloat32}, {.scale = factor}, out.columns, out.dtype, out.at(row, 0));
  });
}

void log_softmax(const Matrix& x, const MutableMatrix& out, const Context& context) {
  const SoftmaxTable& steps = kernel_table(context.isa).softmax;
  for_each_buffered_row(x, context, [&](std::int64_t row, float* /*buffer*/) {
    const FloatRow values{x.at(row, 0), x.dtype};
    const float highest = steps.highest(values, x.columns);
    const double total = steps.exponentiate(values, highest, x.columns, nullptr,
                                            x.at(smaller(row + 1, x.rows - 1), 0));
    steps.rescale(values, {.shift = highest, .offset = static_cast<float>(-std::log(total))},
                  x.columns, out.dtype, out.at(row, 0));
  });
}

void softmax_backward(const Scores& scores, bool is_result, const Matrix& dy, void* dx,
                      const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const SoftmaxTable& steps = table.softmax;
  const std::int64_t width = dy.columns;
  const MutableMatrix out{dx, dy.dtype, dy.rows, width};
  for_each_buffered_row(scores.x, context, [&](std::int64_t row, float* y) {
    const FloatRow buffer{y, kFloat32}, gradient{dy.at(row, 0), dy.dtype};
    if (is_result) {
      table.convert(scores.x.at(row, 0), scores.x.dtype, y, kFloat32, width);
    } else {
      const float factor = exponentiate_scores(steps, scores, row, y);
      steps.rescale(buffer, {.scale = factor}, width, kFloat32, y);
    }
    const auto dot = static_cast<float>(steps.dot(gradient, buffer, width));
    steps.differentiate(gradient, y, dot, width, y);
    if (scores.mask) {
      steps.mask(buffer, {scores.mask(row), scores.scale, 0}, width, out.dtype, out.at(row, 0));
    } else {
      table.convert(y, kFloat32, out.at(row, 0), out.dtype, width);
    }
  });
}

}  // namespace foothill
