#include "kernels/rowwise/cross_entropy.h"

#include <cmath>

#include "kernels/rowwise/softmax.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {

void cross_entropy(const CrossEntropy& loss, void* log_prob, float* losses,
                   const Context& context) {
  using enum DType;
  const SoftmaxTable& steps = kernel_table(context.isa).softmax;
  const Matrix& x = loss.x;
  const MutableMatrix out{log_prob, x.dtype, x.rows, x.columns};
  const double cycles = 100 + kSoftmaxCycles * static_cast<double>(x.columns);
  for_each_range(context, x.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    const Scratch wide(loss.of_classes != nullptr ? bytes(kFloat32, x.columns) : 0);
    for (std::int64_t row = begin; row < end; ++row) {
      const FloatRow logits{x.at(row, 0), x.dtype};
      const float highest = steps.highest(logits, x.columns);
      const double total = steps.exponentiate(logits, highest, x.columns, nullptr,
                                              x.at(smaller(row + 1, end - 1), 0));
      const Rescaling to_log{.shift = highest, .offset = -static_cast<float>(std::log(total))};
      steps.rescale(logits, to_log, x.columns, x.dtype, out.at(row, 0));
      float of_target = 0;
      steps.rescale({x.at(row, loss.targets[row]), x.dtype}, to_log, 1, kFloat32, &of_target);
      double sum = of_target * loss.of_targets[row];
      if (loss.of_classes != nullptr) {
        steps.rescale(logits, to_log, x.columns, kFloat32, wide.data());
        sum += steps.dot({wide.data(), kFloat32}, {loss.of_classes, kFloat32}, x.columns);
      }
      losses[row] = static_cast<float>(-sum);
    }
  });
}

void cross_entropy_backward(const CrossEntropy& loss, bool is_log_prob, void* dx,
                            const Context& context) {
  using enum DType;
  const SoftmaxTable& steps = kernel_table(context.isa).softmax;
  const Matrix& x = loss.x;
  const MutableMatrix out{dx, x.dtype, x.rows, x.columns};
  const double cycles = 100 + kSoftmaxCycles * static_cast<double>(x.columns);
  for_each_range(context, x.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    const Scratch buffer(bytes(kFloat32, x.columns));
    auto* const powers = buffer.data<float>();
    for (std::int64_t row = begin; row < end; ++row) {
      const FloatRow values{x.at(row, 0), x.dtype};
      const double sum =
          steps.exponentiate(values, is_log_prob ? 0 : steps.highest(values, x.columns), x.columns,
                             powers, x.at(smaller(row + 1, end - 1), 0));
      const double total = is_log_prob ? 1 : sum;
      powers[loss.targets[row]] = static_cast<float>(powers[loss.targets[row]] - total);
      steps.rescale({powers, kFloat32}, {.scale = static_cast<float>(loss.of_targets[row] / total)},
                    x.columns, x.dtype, out.at(row, 0));
    }
  });
}

}  // namespace foothill
