#include "aicore/checker.h"

#include <algorithm>

namespace foothill::aicore {

std::int64_t Checker::element_at(std::int64_t address) const {
  return (address - tensor_.address) / size_of(tensor_.type);
}

/// Whether another block ran it, with no barrier since.
bool Checker::is_concurrent(InstructionId earlier) const {
  const Instruction& other = launch_.logged(earlier);
  return earlier != 0 && other.block != instruction_.block && other.phase == instruction_.phase;
}

void Checker::check_wait(InstructionId earlier, const char* verb, const char* earlier_verb) {
  const Instruction& other = launch_.logged(earlier);
  if (instruction_.tick == 0 || other.block != instruction_.block) return;
  if (timeline_.has_finished(other, instruction_.pipe)) return;
  if (launch_.has_reported(Fault::kMissingWait, instruction_.site, other.site)) return;
  report_(Fault::kMissingWait,
          {verb, " ", argument_, " while ", other.described(), " may still be ", earlier_verb,
           " it. Pass it through a queue, or set and wait for HardEvent.", name(other.pipe), "_",
           name(instruction_.pipe)},
          other.site);
}

void Checker::report_race(InstructionId earlier, std::int64_t address, const char* verb,
                          const char* earlier_verb) {
  const Instruction& other = launch_.logged(earlier);
  if (launch_.has_reported(Fault::kRace, instruction_.site, other.site)) return;
  report_(Fault::kRace,
          {verb, " element ", element_at(address), " of ", argument_, ", which block ", other.block,
           " ", earlier_verb, " with ", other.described(), ", and no sync_all lies between them"},
          other.site);
}

void Checker::read(const Footprint& footprint) {
  const auto pipe = static_cast<std::size_t>(instruction_.pipe);
  const Shadow::Visitor visitor = [&](std::int64_t begin, std::int64_t, History& history) {
    // What lies outside the tensor has been reported as that.
    if (!history.defined && !tensor_.is_global() && begin >= tensor_.begin && begin < tensor_.end) {
      report_(
          Fault::kUnwritten,
          {"reads element ", element_at(begin), " of ", argument_, ", which holds no value yet"},
          {});
    }
    check_wait(history.write, "reads", "writing");
    if (is_concurrent(history.write)) report_race(history.write, begin, "reads", "writes");
    if (is_concurrent(history.reads[pipe])) history.displaced_read = history.reads[pipe];
    history.reads[pipe] = id_;
  };
  for (const Piece& piece : pieces_inside(tensor_, footprint)) {
    tensor_.memory->shadow.visit(piece.address, piece.address + piece.size, visitor);
  }
}

void Checker::check_write_race(const History& history, std::int64_t address, std::int64_t size,
                               const std::byte* data) {
  const std::byte* old = tensor_.memory->data + address;
  const bool atomic = instruction_.atomic;
  const auto check = [&](InstructionId earlier, bool wrote) {
    if (!is_concurrent(earlier)) return;
    const bool was_atomic = wrote && launch_.logged(earlier).atomic;
    if (atomic && was_atomic) return;
    if (wrote && atomic != was_atomic) {
      return report_race(earlier, address, atomic ? "accumulates into" : "overwrites",
                         atomic ? "overwrites" : "accumulates into");
    }
    // Blocks may store the same bytes, as overlapping tails do.
    const std::int64_t same = std::mismatch(old, old + size, data).first - old;
    if (same == size) return;
    report_race(earlier, address + same, wrote ? "writes a different value to" : "changes",
                wrote ? "writes" : "reads");
  };
  check(history.write, true);
  check(history.displaced_write, true);
  check(history.displaced_read, false);
  for (const InstructionId read : history.reads) check(read, false);
}

void Checker::write(const Footprint& footprint, const Bytes* data) {
  Piece piece{};
  const Shadow::Visitor visitor = [&](std::int64_t begin, std::int64_t end, History& history) {
    if (tensor_.is_global() && data != nullptr) {
      check_write_race(history, begin, end - begin,
                       &(*data)[piece.position + begin - piece.address]);
    }
    check_wait(history.write, "writes", "writing");
    for (const InstructionId read : history.reads) {
      // The scalar unit has its value before it issues anything else.
      if (launch_.logged(read).pipe != Pipe::kS) check_wait(read, "writes", "reading");
      if (is_concurrent(read)) history.displaced_read = read;
    }
    // A block's own atomic write must not hide its plain one from the other blocks' atomics.
    const Instruction& last = launch_.logged(history.write);
    const bool changes_kind = history.write != 0 && last.phase == instruction_.phase &&
                              last.atomic != instruction_.atomic;
    if (changes_kind || is_concurrent(history.write)) history.displaced_write = history.write;
    history.write = id_;
    history.reads = {};
    history.defined = data != nullptr;
  };
  for (const Piece& next : pieces_inside(tensor_, footprint)) {
    piece = next;
    tensor_.memory->shadow.visit(piece.address, piece.address + piece.size, visitor);
  }
}

}  // namespace foothill::aicore
