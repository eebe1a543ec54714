#include "kernels/ceiling.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "kernels/table.h"
#include "support/check.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// The best rate of several tries. `share(thread)` returns how much it did.
template <class Share>
double best_rate(const Context& context, const Share& share) {
  constexpr int kTries = 12;
  double best = 0;
  for (int i = 0; i < kTries; ++i) {
    std::atomic<std::int64_t> done = 0;
    const auto start = std::chrono::steady_clock::now();
    run_workers(context, context.threads, context.threads, [&](const auto& next) {
      while (const auto thread = next()) done += share(*thread);
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(done) / time.count());
  }
  return best;
}

}  // namespace

double multiply_ceiling(DType dtype, const Context& context) {
  const Microkernel& kernel = kernel_table(context.isa).gemm.family(dtype, dtype).tiled;
  return best_rate(context, [&](std::int64_t /*thread*/) { return kernel.spin(200000); });
}

double read_ceiling(std::int64_t size, const Context& context) {
  require(size > 0, "read_ceiling: size must be positive, but got ", size);
  const AlignedBytes memory = allocate_aligned(size);
  std::memset(memory.get(), 1, size);
  const std::int64_t each = size / context.threads;
  return best_rate(context, [&](std::int64_t thread) {
    // The C library's search is a tuned loop that does little but read.
    return std::memchr(memory.get() + thread * each, 0, each) == nullptr ? each : 0;
  });
}

}  // namespace foothill
