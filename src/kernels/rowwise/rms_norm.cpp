#include "kernels/rowwise/rms_norm.h"

#include <algorithm>
#include <cmath>

#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

using enum DType;

double row_cycles(const Matrix& x, double per_element) {
  return 60 + per_element * static_cast<double>(x.columns);
}

/// A row of a matrix that is laid out like `x`.
template <class Void>
auto* row_of(Void* data, const Matrix& x, std::int64_t row) {
  return BasicMatrix<Void>{data, x.dtype, x.rows, x.columns}.at(row, 0);
}

/// Computes a row's rstd, and records it.
float measure_row(const NormTable& steps, const RmsNorm& norm, std::int64_t row, FloatRow values) {
  const std::int64_t width = norm.x.columns;
  const double mean = steps.sum_of_squares(values, width) / static_cast<double>(width);
  const auto rstd = static_cast<float>(1 / std::sqrt(mean + norm.epsilon));
  if (norm.rstd != nullptr) norm.rstd[row] = rstd;
  return rstd;
}

}  // namespace

void rms_norm(const RmsNorm& norm, void* out, const Context& context) {
  const NormTable& steps = kernel_table(context.isa).norm;
  const Matrix& x = norm.x;
  const double cycles = row_cycles(x, norm.residual != nullptr ? 0.6 : 0.3);
  for_each_range(context, x.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      FloatRow values{x.at(row, 0), x.dtype};
      if (norm.residual != nullptr) {
        void* sum = row_of(norm.sum, x, row);
        steps.add(values, row_of(norm.residual, x, row), x.columns, sum, nullptr);
        values.data = sum;
      }
      steps.scale(values, measure_row(steps, norm, row, values), norm.gamma, x.columns,
                  row_of(out, x, row), x.at(smaller(row + 1, end - 1), 0));
    }
  });
}

void rms_norm_bands(const RmsNorm& norm, const NormBands& how, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const Matrix& x = norm.x;
  if (x.rows == 0 || x.columns == 0) return;
  const Scratch gamma(bytes(kFloat32, x.columns));
  table.convert(norm.gamma.data, norm.gamma.dtype, gamma.data(), kFloat32, x.columns);

  const auto normalize = [&](std::int64_t row, float* wide) {
    void* sum = row_of(norm.sum, x, row);
    table.norm.add({x.at(row, 0), x.dtype}, row_of(norm.residual, x, row), x.columns, sum,
                   how.round_sum ? nullptr : wide);
    if (how.round_sum) table.convert(sum, x.dtype, wide, kFloat32, x.columns);
    const FloatRow values{wide, kFloat32};
    table.norm.scale(values, measure_row(table.norm, norm, row, values), {gamma.data(), kFloat32},
                     x.columns, wide, wide);
    if (how.beta != nullptr) table.norm.add(values, how.beta, x.columns, wide, nullptr);
  };
  constexpr std::int64_t kBandElements = 4096;
  const std::int64_t height = larger(1, kBandElements / x.columns);
  for_each_range(context, x.rows, row_cycles(x, 1.5), [&](std::int64_t begin, std::int64_t end) {
    const Scratch band(bytes(kFloat32, height * x.columns));
    for (std::int64_t first = begin; first < end; first += height) {
      const std::int64_t rows = smaller(height, end - first);
      for (std::int64_t i = 0; i < rows; ++i) {
        normalize(first + i, band.data<float>() + i * x.columns);
      }
      how.consume(first, {band.data(), kFloat32, rows, x.columns});
    }
  });
}

void rms_norm_backward(const RmsNormGradient& gradient, const Context& context) {
  const NormTable& steps = kernel_table(context.isa).norm;
  const Matrix& x = gradient.x;
  std::fill_n(gradient.dgamma, x.columns, 0.0F);
  if (x.rows == 0 || x.columns == 0) return;

  // Each group of rows has its own dgamma. The shape alone decides the groups, so the order of the
  // additions does not depend on the threads.
  constexpr std::int64_t kMaxGroups = 64;
  const std::int64_t height = larger(16, ceil_div(x.rows, kMaxGroups));
  const std::int64_t groups = ceil_div(x.rows, height);
  const Scratch partial(bytes(kFloat32, groups * x.columns));
  const double cycles = static_cast<double>(height) * row_cycles(x, 1);
  for_each_range(context, groups, cycles, [&](std::int64_t begin, std::int64_t end) {
    std::fill_n(partial.data<float>() + begin * x.columns, (end - begin) * x.columns, 0.0F);
    for (std::int64_t row = begin * height; row < smaller(end * height, x.rows); ++row) {
      steps.differentiate({.x = {x.at(row, 0), x.dtype},
                           .dy = row_of(gradient.dy, x, row),
                           .gamma = gradient.gamma,
                           .rstd = gradient.rstd[row],
                           .dx = row_of(gradient.dx, x, row),
                           .dgamma = partial.data<float>() + row / height * x.columns},
                          x.columns);
    }
  });
  for (std::int64_t group = 0; group < groups; ++group) {
    steps.add({gradient.dgamma, kFloat32}, partial.data<float>() + group * x.columns, x.columns,
              gradient.dgamma, nullptr);
  }
}

}  // namespace foothill
