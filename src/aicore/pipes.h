// A core's pipes run side by side. Here instructions run in program order, and a vector clock for
// each pipe records which of them a chip too would have finished.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace foothill::aicore {

enum class Pipe : std::uint8_t { kS, kV, kM, kMte1, kMte2, kMte3, kFix };
inline constexpr std::size_t kPipeCount = 7;

std::string_view name(Pipe pipe);
Pipe pipe_named(std::string_view word);

/// A line of the user's program. The file's name lives as long as the process.
struct Site {
  const char* file = "";
  int line = 0;
};

/// One execution of an instruction.
struct Instruction {
  const char* name = "";
  Site site;
  int block = 0;
  int phase = 0;  ///< How many barriers across blocks came before it.
  Pipe pipe = Pipe::kS;
  std::int64_t tick = 0;  ///< Its number in its pipe, or 0 if it does its own waiting.
  bool atomic = false;

  /// Such as "add at kernel.py:12".
  std::string described() const;
};

/// For each pipe, how many of its instructions are known to have finished.
using Clock = std::array<std::int64_t, kPipeCount>;

class Timeline {
 public:
  /// Returns the tick of a new instruction.
  std::int64_t advance(Pipe pipe);

  /// What a pipe that waits for `pipe`, as it stands now, will know.
  Clock signal(Pipe pipe) const;

  void wait(Pipe pipe, const Clock& signal);

  /// Makes every pipe wait for every other.
  void drain();

  bool has_finished(const Instruction& earlier, Pipe observer) const;

 private:
  std::array<Clock, kPipeCount> clocks_{};
};

}  // namespace foothill::aicore
