#include "kernels/convolution/pass.h"

#include "support/integers.h"

namespace foothill::convolution {

double Pass::cycles() const {
  const auto pixels = static_cast<double>(shape.batch * shape.output_pixels());
  return pixels * static_cast<double>(shape.weights()) / kernel().speed +
         static_cast<double>(source.size + shape.weights()) / 4;
}

std::int64_t balanced_piece(std::int64_t total, std::int64_t limit, std::int64_t step,
                            std::int64_t overhead, std::int64_t tasks, int threads) {
  const std::int64_t fewest = ceil_div(total, larger(limit, step));
  std::int64_t best = 0;
  std::int64_t least = INT64_MAX;
  for (std::int64_t pieces = fewest; pieces < fewest + threads; ++pieces) {
    const std::int64_t size = piece_size(total, pieces, step);
    const std::int64_t time = ceil_div(ceil_div(total, size) * tasks, threads) * (size + overhead);
    if (time >= least) continue;
    least = time;
    best = size;
  }
  return best;
}

}  // namespace foothill::convolution
