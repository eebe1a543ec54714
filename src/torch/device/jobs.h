#pragma once

#include <functional>
#include <future>
#include <memory>

// Runs communication in the background. No thread here is ever joined: a job may be waiting for a
// rank that never comes, and that must not keep the process from exiting.

namespace foothill::npu {

using Job = std::function<void()>;
/// Ready once the job has run and released what it captured. Holds the job's exception, if any.
using JobDone = std::shared_future<void>;

/// Runs jobs one after another on a thread of its own, as a chip's stream orders its collectives.
class JobQueue {
 public:
  JobQueue();
  ~JobQueue();
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;

  JobDone submit(Job job);

  class Task;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Runs a job on a new thread, so that it can overtake any other.
JobDone run_apart(Job job);

/// Returns when no job is left, in any queue or apart.
void wait_for_communication();

}  // namespace foothill::npu
