// A core's flags and barriers, and what it must have settled when it ends.

#include <algorithm>

#include "aicore/core.h"

namespace foothill::aicore {
namespace {

constexpr std::int64_t kLastEventId = 7;

std::string flag_name(Pipe from, Pipe to, std::int64_t id) {
  return join({name(from), "_", name(to), " flag ", id});
}

std::string unset(Pipe from, Pipe to, std::int64_t id) {
  return join({"waits for ", flag_name(from, to, id), ", which is not set"});
}

}  // namespace

std::vector<Core::RaisedFlag>::iterator Core::find_flag(Pipe from, Pipe to, std::int64_t id) {
  require_range("event_id", id, 0, kLastEventId);
  auto flag = flags_.begin();
  while (flag != flags_.end() && (flag->from != from || flag->to != to || flag->id != id)) ++flag;
  return flag;
}

void Core::hold_up(Pipe pipe) {
  for (EarlyWait& wait : early_waits_) {
    if (wait.to == pipe && !wait.held_up) wait.held_up = instruction_;
  }
}

void Core::drain() {
  if (!early_waits_.empty()) {
    const EarlyWait& wait = early_waits_.front();
    launch_->abort(Fault::kDeadlock, wait.waiter, unset(wait.from, wait.to, wait.id));
  }
  timeline_.drain();
}

void Core::set_flag(Pipe from, Pipe to, std::int64_t id) {
  issue("set_flag");
  hold_up(from);
  const auto early = std::ranges::find_if(early_waits_, [&](const EarlyWait& wait) {
    return wait.from == from && wait.to == to && wait.id == id;
  });
  if (early != early_waits_.end()) {
    if (early->held_up) {
      refuse({early->held_up->described(), " has to wait for this flag, but running instructions ",
              "out of their order is not implemented. Move set_flag before it"});
    }
    timeline_.wait(to, timeline_.signal(from));
    early_waits_.erase(early);
    return;
  }
  if (const auto raised = find_flag(from, to, id); raised != flags_.end()) {
    report(Fault::kUnpairedFlag,
           {"sets ", flag_name(from, to, id), " again, with no wait_flag since ",
            raised->setter.described()},
           raised->setter.site);
  }
  flags_.push_back({from, to, id, timeline_.signal(from), instruction_});
}

bool Core::wait_flag(Pipe from, Pipe to, std::int64_t id) {
  issue("wait_flag");
  const auto raised = find_flag(from, to, id);
  if (raised == flags_.end()) {
    // The scalar unit issues every instruction, so nothing can come while it waits.
    if (to == Pipe::kS) abort(Fault::kDeadlock, {unset(from, to, id)});
    early_waits_.push_back({from, to, id, instruction_, std::nullopt});
    return false;
  }
  timeline_.wait(to, raised->signal);
  flags_.erase(raised);
  return true;
}

void Core::pipe_barrier(std::optional<Pipe> pipe) {
  // The instructions of one pipe are taken to finish in order, so its own barrier adds nothing.
  if (!pipe) drain();
}

void Core::arrive() {
  issue("sync_all");
  const Chip& chip = launch_->chip();
  if (launch_->blocks() > chip.vector_cores) {
    abort(Fault::kDeadlock, {"waits for ", launch_->blocks(), " blocks, but ", chip.name,
                             " runs only ", chip.vector_cores, " at a time"});
  }
  drain();
}

void Core::give_up(int absent) const {
  abort(Fault::kDeadlock, {"waits for block ", absent, ", which has ended"});
}

void Core::give_up_polling() const {
  abort(Fault::kDeadlock, {"polls global memory that no block will ever change"});
}

void Core::check_buffers() {
  for (const auto& buffer : buffers_) {
    if (buffer->state == Buffer::State::kFree) continue;
    launch_->report(Fault::kQueueMisuse, buffer->last_change, {},
                    buffer->state == Buffer::State::kQueued ? "has no de_que to match"
                                                            : "has no free_tensor to match");
  }
  buffers_.clear();
}

void Core::finish() {
  drain();
  for (const RaisedFlag& flag : flags_) {
    launch_->report(
        Fault::kUnpairedFlag, flag.setter, {},
        join({"sets ", flag_name(flag.from, flag.to, flag.id), ", which nothing waits for"}));
  }
  if (atomic_ != Atomic::kNone) {
    launch_->report(Fault::kUnpairedFlag, atomic_setter_, {}, "has no set_atomic_none to match");
  }
  check_buffers();
}

}  // namespace foothill::aicore
