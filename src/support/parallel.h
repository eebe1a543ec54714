#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "foothill/context.h"

namespace foothill {

/// How many threads are worth waking for a job of about `cycles` on one core.
int useful_threads(const Context& context, double cycles);

/// Hands out tasks 0 to count - 1. Each worker starts on a share of its own, so a repeated call
/// finds its data in the same core's cache, and then takes from the others' shares.
class TaskQueue {
 public:
  TaskQueue(std::int64_t count, int workers);
  std::optional<std::int64_t> take(int worker);

 private:
  struct alignas(64) Share {
    std::atomic<std::int64_t> next;
    std::int64_t end = 0;
  };
  std::vector<Share> shares_;
};

/// Calls `work(next)` on up to `threads` threads. `next()` gives a task, or nothing at the end.
/// This form suits workers that set something up before their first task.
template <class Work>
void run_workers(const Context& context, int threads, std::int64_t tasks, const Work& work) {
  const int workers = tasks < threads ? static_cast<int>(tasks) : threads;
  if (workers <= 1) {
    std::int64_t taken = 0;
    if (tasks > 0) work([&] { return taken < tasks ? std::optional(taken++) : std::nullopt; });
    return;
  }
  TaskQueue queue(tasks, workers);
  context.parallel_for(workers, [&](int worker) { work([&] { return queue.take(worker); }); });
}

/// Calls `body(begin, end)` on ranges that cover 0 to `count`, each item about `cycles` of work.
template <class Body>
void for_each_range(const Context& context, std::int64_t count, double cycles, const Body& body) {
  const int threads = useful_threads(context, static_cast<double>(count) * cycles);
  const std::int64_t wanted = threads == 1 ? 1 : 8 * std::int64_t{threads};
  const std::int64_t ranges = count < wanted ? count : wanted;
  run_workers(context, threads, ranges, [&](const auto& next) {
    while (const auto range = next()) body(count * *range / ranges, count * (*range + 1) / ranges);
  });
}

/// Calls `job(index, context)` for `count` jobs that can each use threads themselves: side by side
/// if there are enough to go round or they are small, and otherwise one after another.
template <class Job>
void for_each_job(const Context& context, std::int64_t count, double cycles, const Job& job) {
  const bool enough = count % context.threads == 0 || count >= 4 * std::int64_t{context.threads};
  const bool large = useful_threads(context, cycles / 8) == context.threads;
  if (count == 1 || (large && !enough)) {
    for (std::int64_t index = 0; index < count; ++index) job(index, context);
    return;
  }
  const Context serial{context.isa};
  for_each_range(context, count, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) job(index, serial);
  });
}

}  // namespace foothill
