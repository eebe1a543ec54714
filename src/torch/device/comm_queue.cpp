#include "torch/device/comm_queue.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "torch/device/runtime/interrupt.h"

namespace foothill::npu {

/// The ledger's mutex guards all of it.
struct Jobs::Outcome {
  JobGroup group{};
  bool ended = false;
  bool told = false;
  bool given_up = false;
  std::optional<std::string> failure;
  std::optional<Hazard> hazard;
};

namespace {

using JobOutcome = std::shared_ptr<Jobs::Outcome>;

struct JobLedger {
  std::mutex mutex;
  std::condition_variable job_ended;
  /// Both in the order in which they got there.
  std::list<JobOutcome> running;
  std::list<JobOutcome> troubled;
};

JobLedger& job_ledger() {
  static JobLedger& instance = *new JobLedger;  // Jobs may end after every static is gone.
  return instance;
}

/// Takes the ended jobs that have something untold out of the ledger.
std::vector<JobOutcome> take_untold(std::optional<JobGroup> group) {
  const std::scoped_lock lock(job_ledger().mutex);
  std::vector<JobOutcome> untold;
  std::erase_if(job_ledger().troubled, [&](const JobOutcome& job) {
    if (group && job->group != *group) return job->told;
    if (!std::exchange(job->told, true)) untold.push_back(job);
    return true;
  });
  return untold;
}

}  // namespace

JobGroup new_job_group() {
  static std::atomic<std::uint64_t> made = 0;
  return JobGroup{++made};
}

Jobs Jobs::running(std::optional<JobGroup> group) {
  const std::scoped_lock lock(job_ledger().mutex);
  Jobs found;
  for (const JobOutcome& job : job_ledger().running) {
    if (!group || job->group == *group) found.jobs_.push_back(job);
  }
  return found;
}

void Jobs::add(const Jobs& others) {
  jobs_.insert(jobs_.end(), others.jobs_.begin(), others.jobs_.end());
}

bool Jobs::have_ended() const {
  const std::scoped_lock lock(job_ledger().mutex);
  return std::ranges::all_of(jobs_, &Outcome::ended);
}

bool Jobs::wait(std::optional<std::chrono::milliseconds> timeout) const {
  using std::chrono::steady_clock;
  if (have_ended()) return true;
  JobLedger& ledger = job_ledger();
  const auto give_up = [&] {
    const std::scoped_lock lock(ledger.mutex);
    for (const JobOutcome& job : jobs_) job->given_up = true;
  };
  auto next = jobs_.begin();
  const auto all_ended = [&] {
    next = std::ranges::find_if_not(next, jobs_.end(), &Outcome::ended);
    return next == jobs_.end();
  };
  const steady_clock::time_point start = steady_clock::now();
  std::chrono::milliseconds left = timeout.value_or(kInterruptPeriod);
  while (left.count() > 0) {
    bool ended = false;
    // A job may need the interpreter to release its tensors.
    without_interpreter([&] {
      std::unique_lock lock(ledger.mutex);
      ended = ledger.job_ended.wait_for(lock, std::min(left, kInterruptPeriod), all_ended);
    });
    if (ended) return true;
    try {
      check_interrupt();
    } catch (const std::exception&) {
      give_up();
      throw;
    }
    if (timeout) {
      left = *timeout - std::chrono::floor<std::chrono::milliseconds>(steady_clock::now() - start);
    }
  }
  give_up();
  return false;
}

bool Jobs::was_given_up() const {
  const std::scoped_lock lock(job_ledger().mutex);
  return std::ranges::any_of(jobs_,
                             [](const JobOutcome& job) { return job->given_up && !job->ended; });
}

std::optional<std::string> Jobs::failure() const {
  const std::scoped_lock lock(job_ledger().mutex);
  for (const JobOutcome& job : jobs_) {
    if (job->failure) return job->failure;
  }
  return std::nullopt;
}

void Jobs::mark_reported() const {
  const std::scoped_lock lock(job_ledger().mutex);
  for (const JobOutcome& job : jobs_) job->told = true;
}

void Jobs::rethrow() const {
  const std::optional<std::string> message = failure();
  if (!message) return;
  mark_reported();
  C10_THROW_ERROR(DistBackendError, *message);
}

struct JobQueue::State {
  struct QueuedJob {
    Job job;
    std::list<JobOutcome>::iterator entry;

    void run() {
      std::optional<std::string> failure;
      std::optional<Hazard> hazard;
      try {
        // Destroyed before the waiter wakes: releasing a tensor can need a live interpreter.
        hazard = std::exchange(job, nullptr)();
      } catch (const c10::Error& error) {
        failure = error.msg();
      } catch (const std::exception& error) {
        failure = error.what();
      }
      JobLedger& ledger = job_ledger();
      const std::scoped_lock lock(ledger.mutex);
      Jobs::Outcome& outcome = **entry;
      outcome.ended = true;
      outcome.failure = std::move(failure);
      outcome.hazard = std::move(hazard);
      if (outcome.failure || outcome.hazard) ledger.troubled.push_back(*entry);
      ledger.running.erase(entry);
      ledger.job_ended.notify_all();
    }
  };

  std::mutex mutex;
  std::condition_variable filled;
  std::deque<QueuedJob> jobs;
  bool has_thread = false;

  bool run_next() {
    // Long enough to serve a training loop with one thread.
    constexpr std::chrono::seconds kIdleTime{5};
    std::unique_lock lock(mutex);
    has_thread = filled.wait_for(lock, kIdleTime, [&] { return !jobs.empty(); });
    if (!has_thread) return false;
    QueuedJob job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    job.run();
    return true;
  }
};

JobQueue::JobQueue(JobGroup group) : group_(group), state_(std::make_shared<State>()) {}

Jobs JobQueue::submit(Job job) {
  const std::scoped_lock lock(state_->mutex, job_ledger().mutex);
  if (!state_->has_thread) {
    std::thread([state = state_] {
      while (state->run_next()) {
      }
    }).detach();
    state_->has_thread = true;
  }
  const auto outcome = std::make_shared<Jobs::Outcome>();
  outcome->group = group_;
  std::list<JobOutcome>& running = job_ledger().running;
  state_->jobs.push_back({std::move(job), running.insert(running.end(), outcome)});
  state_->filled.notify_one();
  return Jobs(outcome);
}

void report_pending_failures(std::optional<JobGroup> group) {
  constexpr int kMaxShown = 3;
  const std::vector<JobOutcome> untold = take_untold(group);
  std::string message;
  int failures = 0;
  for (const JobOutcome& job : untold) {
    if (job->failure && ++failures <= kMaxShown) message += *job->failure + "\n";
  }
  TORCH_CHECK_WITH(DistBackendError, failures == 0, message, "This is from ", failures,
                   failures == 1 ? " earlier call" : " earlier calls",
                   " whose work had not been waited for.");
  for (const JobOutcome& job : untold) report(*job->hazard);
}

void wait_for_communication() {
  Jobs::running().wait();
  report_pending_failures();
}

}  // namespace foothill::npu
