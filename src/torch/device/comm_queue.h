// Runs communication in the background, and keeps what went wrong until the program has been told.
// No thread here is ever joined: a job may be waiting for a rank that never comes, and that must
// not keep the process from exiting.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "torch/device/hazards/hazards.h"

namespace foothill::npu {

/// It fails by throwing. A hazard is returned, since only the program's thread can report one.
using Job = std::function<std::optional<Hazard>()>;

/// The jobs of one process group.
enum class JobGroup : std::uint64_t {};
JobGroup new_job_group();

/// Some jobs that have been submitted. A job ends once it has run and released what it captured.
class Jobs {
 public:
  struct Outcome;

  Jobs() = default;
  explicit Jobs(std::shared_ptr<Outcome> job) : jobs_{std::move(job)} {}
  /// Those of one group, or of all, that have not ended.
  static Jobs running(std::optional<JobGroup> group = std::nullopt);

  void add(const Jobs& others);

  bool have_ended() const;
  /// Returns whether they ended in time. Ctrl-C ends it with an exception.
  bool wait(std::optional<std::chrono::milliseconds> timeout = std::nullopt) const;
  /// Whether a wait for one that is still running was cut short.
  bool was_given_up() const;

  /// The first error among those that have ended.
  std::optional<std::string> failure() const;
  /// From now on, report_pending_failures passes over these.
  void mark_reported() const;
  /// Throws that error as a DistBackendError, if there is one, and so tells of them all.
  void rethrow() const;

 private:
  std::vector<std::shared_ptr<Outcome>> jobs_;
};

/// Runs jobs one after another, as a chip's stream does. It has a thread only while it is busy.
class JobQueue {
 public:
  explicit JobQueue(JobGroup group);

  Jobs submit(Job job);

 private:
  struct State;
  JobGroup group_;
  std::shared_ptr<State> state_;
};

/// Throws one DistBackendError for the failures, in one group or in all, that the program has not
/// been told of, or else reports such hazards. It does not wait.
void report_pending_failures(std::optional<JobGroup> group = std::nullopt);

/// Waits for every job so far, and then calls report_pending_failures.
void wait_for_communication();

}  // namespace foothill::npu
