#include "kernels/convolution/partial_sums.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "support/integers.h"
#include "support/parallel.h"

namespace foothill::convolution {
namespace {

std::int64_t count_parts(std::int64_t weights, std::int64_t tasks, std::int64_t pieces) {
  constexpr std::int64_t kEnoughTasks = 32;
  constexpr std::int64_t kMaxFloats = 1 << 20;
  const auto affordable = static_cast<std::int64_t>(std::sqrt(static_cast<double>(pieces)));
  const std::int64_t parts = std::min({kEnoughTasks / tasks, kMaxFloats / weights, affordable});
  return static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(larger(parts, 1)));
}

}  // namespace

PartialSums::PartialSums(const Pass& pass, void* weights, std::int64_t tasks, std::int64_t pieces)
    : pass_(pass),
      weights_(weights),
      parts_(count_parts(pass.shape.weights(), tasks, pieces)),
      sums_(parts_ == 1 ? 0 : parts_ * pass.shape.weights() * kWordBytes) {}

void PartialSums::write(std::int64_t part, std::int64_t start, const float* sums,
                        std::int64_t count) const {
  if (parts_ > 1) {
    std::copy_n(sums, count, sums_.data<float>() + part * pass_.shape.weights() + start);
    return;
  }
  const DType dtype = pass_.shape.dtype;
  pass_.table.convert(sums, DType::kFloat32,
                      static_cast<std::byte*>(weights_) + bytes(dtype, start), dtype, count);
}

void PartialSums::finish() const {
  if (parts_ == 1) return;
  const DType dtype = pass_.shape.dtype;
  const std::int64_t size = pass_.shape.weights();
  for_each_range(pass_.context, size, static_cast<double>(parts_) / 4,
                 [&](std::int64_t begin, std::int64_t end) {
                   float* total = sums_.data<float>() + begin;
                   std::vector<WeightedRow> rows(parts_);
                   for (std::int64_t i = 0; i < parts_; ++i) rows[i] = {total + i * size, 1};
                   pass_.table.element.mix(DType::kFloat32, rows.data(), parts_, total,
                                           end - begin);
                   pass_.table.convert(total, DType::kFloat32,
                                       static_cast<std::byte*>(weights_) + bytes(dtype, begin),
                                       dtype, end - begin);
                 });
}

}  // namespace foothill::convolution
