// Loading into L2 a few lines at a time, between the steps of other work.

#pragma once

#include "kernels/gemm/microkernel.h"
#include "kernels/simd/vector.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {

/// For contiguous bytes, which need no test at each line.
class RunFetcher {
 public:
  RunFetcher() = default;

  /// Will have fetched `size` bytes after `steps` steps, if `max_lines` a step are enough.
  FOOTHILL_INLINE RunFetcher(const std::byte* address, std::int64_t size, std::int64_t steps,
                             std::int64_t max_lines = INT32_MAX)
      : next_(address),
        left_(size),
        per_step_(smaller(piece_size(size, steps, kLineBytes), max_lines * kLineBytes)) {}

  FOOTHILL_INLINE void step() {
    if (left_ <= 0) return;
    for (std::int64_t i = 0; i < per_step_; i += kLineBytes) prefetch<2>(next_, i);
    next_ += per_step_;
    left_ -= per_step_;
  }

 private:
  const std::byte* next_ = nullptr;
  std::int64_t left_ = 0;
  std::int64_t per_step_ = 0;
};

/// For a matrix with any stride.
class Fetcher {
 public:
  Fetcher() = default;

  /// Will have fetched all of `matrix`, which may be empty, after `steps` steps.
  FOOTHILL_INLINE Fetcher(const Matrix& matrix, std::int64_t steps) {
    if (matrix.data == nullptr) return;
    const bool by_rows = matrix.column_stride == 1;
    run_ = static_cast<const std::byte*>(matrix.data);
    run_bytes_ = bytes(matrix.dtype, by_rows ? matrix.columns : matrix.rows);
    stride_ = bytes(matrix.dtype, by_rows ? matrix.row_stride : matrix.column_stride);
    runs_ = by_rows ? matrix.rows : matrix.columns;
    lines_per_step_ = smaller(ceil_div(runs_ * ceil_div(run_bytes_, kLineBytes), steps), kMaxLines);
  }

  FOOTHILL_INLINE void step() {
    for (std::int64_t i = 0; i < lines_per_step_ && runs_ > 0; ++i) {
      prefetch<2>(run_, offset_);
      offset_ += kLineBytes;
      if (offset_ < run_bytes_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  /// More would wait for the core's few buffers of missing lines, and hold up the other work.
  static constexpr std::int64_t kMaxLines = 16;

  const std::byte* run_ = nullptr;
  std::int64_t offset_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t stride_ = 0;
  std::int64_t runs_ = 0;
  std::int64_t lines_per_step_ = 0;
};

}  // namespace foothill::FOOTHILL_TARGET
