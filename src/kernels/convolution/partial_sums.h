#pragma once

#include <cstdint>

#include "kernels/convolution/pass.h"
#include "support/memory.h"

namespace foothill::convolution {

/// The gradient of the weights. Where they are too few to share among threads, the pixels are cut
/// into parts, by shape alone, and the parts' sums are added in order.
class PartialSums {
 public:
  /// `tasks` is what one part gives. Each part costs about as much as one of `pieces` of work.
  PartialSums(const Pass& pass, void* weights, std::int64_t tasks, std::int64_t pieces);

  std::int64_t parts() const { return parts_; }

  /// Takes one part's sums for `count` weights from `start` on.
  void write(std::int64_t part, std::int64_t start, const float* sums, std::int64_t count) const;

  /// To be called once all have been written.
  void finish() const;

 private:
  const Pass& pass_;
  void* weights_;
  std::int64_t parts_;
  Scratch sums_;
};

}  // namespace foothill::convolution
