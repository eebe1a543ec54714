#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>

#include "aicore/pipes.h"

namespace foothill::aicore {

/// An instruction's place in its launch's log. 0 stands for none.
using InstructionId = std::uint32_t;

/// Who last touched a byte.
struct History {
  InstructionId write = 0;
  std::array<InstructionId, kPipeCount> reads{};  ///< Since that write.
  /// The latest accesses that lost their place above, but may yet race with a later one.
  InstructionId displaced_write = 0;
  InstructionId displaced_read = 0;
  bool defined = false;

  bool operator==(const History&) const = default;
};

/// The history of every byte of a memory. Neighbours with one history share an entry, so the cost
/// of an access depends on how many pieces it has, and not on their size.
class Shadow {
 public:
  using Visitor = std::function<void(std::int64_t begin, std::int64_t end, History&)>;

  /// Calls `visitor` on stretches that cover `begin` to `end`, neither of which is negative.
  void visit(std::int64_t begin, std::int64_t end, const Visitor& visitor);

 private:
  using Stretches = std::map<std::int64_t, History>;

  Stretches::iterator split(std::int64_t at);

  Stretches stretches_{{0, History{}}};  ///< Each ends where the next begins.
};

}  // namespace foothill::aicore
