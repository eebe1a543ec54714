#include "aicore/pipes.h"

#include "aicore/text.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

constexpr std::array<std::string_view, kPipeCount> kNames{"S",    "V",    "M",  "MTE1",
                                                          "MTE2", "MTE3", "FIX"};

constexpr std::size_t index(Pipe pipe) { return static_cast<std::size_t>(pipe); }

void merge(Clock& clock, const Clock& other) {
  for (std::size_t i = 0; i < kPipeCount; ++i) clock[i] = larger(clock[i], other[i]);
}

}  // namespace

std::string_view name(Pipe pipe) { return kNames.at(index(pipe)); }

Pipe pipe_named(std::string_view word) { return static_cast<Pipe>(index_of("pipe", word, kNames)); }

std::string Instruction::described() const {
  const std::string_view path = site.file;
  return join({name, " at ", path.substr(path.rfind('/') + 1), ":", site.line});
}

std::int64_t Timeline::advance(Pipe pipe) { return ++clocks_[index(pipe)][index(pipe)]; }

Clock Timeline::signal(Pipe pipe) const { return clocks_[index(pipe)]; }

void Timeline::wait(Pipe pipe, const Clock& signal) {
  merge(clocks_[index(pipe)], signal);
  if (pipe != Pipe::kS) return;
  // The scalar unit issues every instruction, so while it waits, they all do.
  for (Clock& clock : clocks_) merge(clock, signal);
}

void Timeline::drain() {
  Clock all{};
  for (const Clock& clock : clocks_) merge(all, clock);
  clocks_.fill(all);
}

bool Timeline::has_finished(const Instruction& earlier, Pipe observer) const {
  return clocks_[index(observer)][index(earlier.pipe)] >= earlier.tick;
}

}  // namespace foothill::aicore
