#include "torch/device/jobs.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace foothill::npu {
namespace {

std::atomic<int> unfinished_jobs = 0;

}  // namespace

class JobQueue::Task {
 public:
  explicit Task(Job job) : job_(std::move(job)) { ++unfinished_jobs; }

  JobDone done() { return promise_.get_future().share(); }

  void run() {
    try {
      // Destroyed before the waiter wakes: releasing a tensor can need a live interpreter.
      std::exchange(job_, nullptr)();
      promise_.set_value();
    } catch (const std::exception&) {
      promise_.set_exception(std::current_exception());
    }
    if (--unfinished_jobs == 0) unfinished_jobs.notify_all();
  }

 private:
  Job job_;
  std::promise<void> promise_;
};

struct JobQueue::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  bool closed = false;

  bool run_next() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return closed || !tasks.empty(); });
    if (tasks.empty()) return false;
    Task task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    task.run();
    return true;
  }
};

JobQueue::JobQueue() : state_(std::make_shared<State>()) {
  std::thread([state = state_] {
    while (state->run_next()) {
    }
  }).detach();
}

JobQueue::~JobQueue() {
  const std::lock_guard lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_one();
}

JobDone JobQueue::submit(Job job) {
  const std::lock_guard lock(state_->mutex);
  state_->changed.notify_one();
  return state_->tasks.emplace_back(std::move(job)).done();
}

JobDone run_apart(Job job) {
  JobQueue::Task task(std::move(job));
  JobDone done = task.done();
  std::thread(&JobQueue::Task::run, std::move(task)).detach();
  return done;
}

void wait_for_communication() {
  while (const int count = unfinished_jobs) unfinished_jobs.wait(count);
}

}  // namespace foothill::npu
