// The core that runs one block. Every access of every instruction goes through read() and write(),
// which keep it inside memory that the launch owns and show it to the checker.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "aicore/launch.h"
#include "aicore/memory.h"
#include "aicore/pipes.h"
#include "aicore/text.h"

namespace foothill::aicore {

enum class Atomic : std::uint8_t { kNone, kAdd, kMax, kMin };
Atomic atomic_named(std::string_view word);

class Core {
 public:
  Core(std::shared_ptr<Launch> launch, int block);

  /// Begins an instruction. Without a pipe it does its own waiting, or touches no data.
  void issue(const char* name, std::optional<Pipe> pipe = std::nullopt);

  /// `argument` is the tensor's name in messages.
  Bytes read(const char* argument, const Tensor& tensor, const Footprint& footprint);
  void write(const char* argument, const Tensor& tensor, const Footprint& footprint, Bytes data,
             Atomic atomic = Atomic::kNone);
  /// A write of values that no kernel may rely on.
  void spoil(const char* argument, const Tensor& tensor, const Footprint& footprint);

  /// Throws unless the tensor is this block's to use, and the access one that a chip survives.
  void require_reach(const char* argument, const Tensor& tensor, const Footprint& footprint) const;
  void check_alignment(const char* argument, const Tensor& tensor,
                       std::int64_t bytes = kBlockBytes);
  void require_type(const char* argument, const Tensor& tensor, ElementSet types) const;
  void require_range(const char* argument, std::int64_t value, std::int64_t lowest,
                     std::int64_t highest) const;

  /// These three speak of the current instruction.
  void report(Fault fault, Text detail, Site other = {});
  [[noreturn]] void abort(Fault fault, Text detail) const;
  [[noreturn]] void refuse(Text detail) const;

  /// The next `size` bytes of an on-chip memory.
  Tensor reserve(Space space, std::int64_t size);
  /// A tensor at an address of the kernel's choosing.
  Tensor place(Space space, std::int64_t address, std::int64_t size);
  /// Takes back all that was reserved.
  void reset_memories();
  /// Has finish() check that a queue's buffer is free.
  void watch(std::shared_ptr<Buffer> buffer) { buffers_.push_back(std::move(buffer)); }

  void set_flag(Pipe from, Pipe to, std::int64_t id);
  /// Returns whether the flag is set yet.
  bool wait_flag(Pipe from, Pipe to, std::int64_t id);
  /// A barrier for one pipe, or for all.
  void pipe_barrier(std::optional<Pipe> pipe);
  /// This core's part of a barrier across blocks. The driver does the waiting.
  void arrive();
  /// Throws, because block `absent` has ended without reaching that barrier.
  [[noreturn]] void give_up(int absent) const;
  /// Throws, because the driver has found that the block polls in vain.
  [[noreturn]] void give_up_polling() const;
  /// A hash of the on-chip memories.
  std::size_t digest() const;

  /// How copies to global memory combine with what is there.
  void set_atomic(Atomic atomic, std::optional<Element> type);
  Atomic atomic_for(const Tensor& destination) const;

  /// Reports what the block has left undone.
  void finish();

  Launch& launch() const { return *launch_; }
  Timeline& timeline() { return timeline_; }
  const Instruction& instruction() const { return instruction_; }

 private:
  struct RaisedFlag {
    Pipe from;
    Pipe to;
    std::int64_t id;
    Clock signal;
    Instruction setter;
  };

  /// A wait_flag that comes before its set_flag. It holds up its own pipe, and no other.
  struct EarlyWait {
    Pipe from;
    Pipe to;
    std::int64_t id;
    Instruction waiter;
    /// The first instruction behind it. That runs at once here, so the block cannot end well.
    std::optional<Instruction> held_up;
  };

  void hold_up(Pipe pipe);
  /// Every pipe waits for every other.
  void drain();
  void check_access(const char* verb, const char* argument, const Tensor& tensor,
                    const Footprint& footprint);
  void watch_for_polling(const Tensor& tensor, const Footprint& footprint);
  InstructionId logged();
  std::vector<RaisedFlag>::iterator find_flag(Pipe from, Pipe to, std::int64_t id);
  void check_buffers();

  std::shared_ptr<Launch> launch_;
  int block_;
  Timeline timeline_;
  Instruction instruction_;
  InstructionId instruction_id_ = 0;
  std::array<std::shared_ptr<Memory>, kOnChipSpaces> memories_;
  std::array<std::int64_t, kOnChipSpaces> reserved_{};
  std::vector<std::shared_ptr<Buffer>> buffers_;
  std::vector<RaisedFlag> flags_;
  std::vector<EarlyWait> early_waits_;
  Atomic atomic_ = Atomic::kNone;
  std::optional<Element> atomic_type_;
  Instruction atomic_setter_;
  /// The global addresses read since global memory had this version.
  std::unordered_set<std::uintptr_t> polled_;
  std::int64_t polled_version_ = 0;
  /// How much of its turn the block has spent on reads of global memory.
  std::int64_t turn_spent_ = 0;
};

}  // namespace foothill::aicore
