#include "support/parallel.h"

#include <algorithm>

#include "support/check.h"

namespace foothill {

int useful_threads(const Context& context, double cycles) {
  // Waking a pool's thread and waiting for it costs a few thousand cycles.
  constexpr double kCyclesPerThread = 12000;
  require(context.threads >= 1, "Context: threads must be at least 1, but got ", context.threads);
  require(context.threads == 1 || context.parallel_for, "Context: ", context.threads,
          " threads need a parallel_for, but got none");
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, context.threads));
}

TaskQueue::TaskQueue(std::int64_t count, int workers) : shares_(workers) {
  for (int worker = 0; worker < workers; ++worker) {
    shares_[worker].next = count * worker / workers;
    shares_[worker].end = count * (worker + 1) / workers;
  }
}

std::optional<std::int64_t> TaskQueue::take(int worker) {
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    Share& share = shares_[(worker + i) % shares_.size()];
    if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
    const std::int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
    if (task < share.end) return task;
  }
  return std::nullopt;
}

}  // namespace foothill
