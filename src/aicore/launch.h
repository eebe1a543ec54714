// What the blocks of one launch share: global memory, the log of instructions, and the findings.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "aicore/memory.h"
#include "foothill/context.h"

namespace foothill::aicore {

enum class Fault : std::uint8_t {
  kOutOfBounds,
  kOverflow,
  kMisaligned,
  kUnwritten,
  kMissingWait,
  kUnpairedFlag,
  kQueueMisuse,
  kRace,
  kDeadlock,
};

struct Finding {
  std::string message;  ///< Names the kind, the kernel, the block and the lines.
  Site site;
  bool fatal;  ///< The kernel cannot go on, whatever FOOTHILL_CHECKS says.
};

/// What the machine asks of the program that drives it. Each may throw.
struct Driver {
  std::function<Site()> locate;  ///< The user's line that is running.
  std::function<void(const Finding&)> report;
  std::function<void()> pause;  ///< Lets other blocks run: this one may be waiting for them.
};

/// Its blocks may run on several threads, but only one at a time.
class Launch {
 public:
  Launch(std::string kernel, int blocks, Context context, Driver driver);

  /// Lends the kernel `size` bytes at `offset` in an allocation, until close().
  Tensor lend(std::byte* allocation, std::int64_t allocated, std::int64_t offset, std::int64_t size,
              Element type);
  void close();

  /// To be called when every block has reached a barrier.
  void next_phase() {
    ++phase_;
    ++version_;
  }

  std::uint64_t id() const { return id_; }
  int blocks() const { return blocks_; }
  int phase() const { return phase_; }
  bool is_checked() const { return checked_; }
  const Chip& chip() const { return chip_; }
  const Context& context() const { return context_; }
  const Driver& driver() const { return driver_; }

  InstructionId log(const Instruction& instruction);
  const Instruction& logged(InstructionId id) const { return log_[id]; }

  /// Reports a fault of `culprit`, unless checks are off or any block has had the same fault with
  /// the same lines. `other` is the second line, if there is one.
  void report(Fault fault, const Instruction& culprit, Site other, const std::string& detail);
  bool has_reported(Fault fault, Site site, Site other) const;
  [[noreturn]] void abort(Fault fault, const Instruction& culprit, const std::string& detail) const;

  void note_change() { ++version_; }
  /// Grows whenever global memory changes, and at each barrier.
  std::int64_t version() const { return version_; }

 private:
  struct Reported {
    Fault fault;
    Site site;
    Site other;
  };

  std::string message(Fault fault, const Instruction& culprit, const std::string& detail) const;

  std::uint64_t id_;
  std::string kernel_;
  int blocks_;
  bool checked_;
  const Chip& chip_;
  Context context_;
  Driver driver_;
  int phase_ = 0;
  std::int64_t version_ = 0;
  std::vector<std::shared_ptr<Memory>> memories_;
  std::vector<Instruction> log_{1};
  std::vector<Reported> reported_;
};

}  // namespace foothill::aicore
