#include "aicore/launch.h"

#include <array>
#include <atomic>

#include "aicore/text.h"
#include "foothill/error.h"
#include "support/hazards.h"

namespace foothill::aicore {
namespace {

constexpr std::int64_t kMaxBlocks = 65535;
std::atomic<std::uint64_t> launches = 0;

std::string_view name(Fault fault) {
  constexpr std::array kNames{"out of bounds",    "on-chip overflow",    "misaligned",
                              "unwritten memory", "missing wait",        "unpaired flag",
                              "queue misuse",     "race between blocks", "deadlock"};
  return kNames.at(static_cast<std::size_t>(fault));
}

bool same(Site a, Site b) { return a.file == b.file && a.line == b.line; }

}  // namespace

Launch::Launch(std::string kernel, int blocks, Context context, Driver driver)
    : id_(++launches),
      kernel_(std::move(kernel)),
      blocks_(blocks),
      checked_(current_checks() != Checks::kOff),
      chip_(current_chip()),
      context_(std::move(context)),
      driver_(std::move(driver)) {
  require_range(kernel_, "the number of blocks", blocks, 1, kMaxBlocks);
}

Tensor Launch::lend(std::byte* allocation, std::int64_t allocated, std::int64_t offset,
                    std::int64_t size, Element type) {
  require_range(kernel_, "the end of a tensor in its storage", offset + size, 0, allocated);
  Tensor tensor{nullptr, type, offset, offset, offset + size};
  // Arguments that share an allocation must share its history.
  for (const auto& memory : memories_) {
    if (memory->data == allocation && memory->size == allocated) tensor.memory = memory;
  }
  if (!tensor.memory) {
    tensor.memory = memories_.emplace_back(std::make_shared<Memory>());
    tensor.memory->launch = id_;
    tensor.memory->data = allocation;
    tensor.memory->size = allocated;
  }
  tensor.memory->open({offset, size});
  return tensor;
}

void Launch::close() {
  for (const auto& memory : memories_) {
    memory->data = nullptr;
    memory->size = 0;
    memory->reachable.clear();
  }
  // The callbacks may hold the launch's owner.
  driver_ = {};
}

InstructionId Launch::log(const Instruction& instruction) {
  log_.push_back(instruction);
  return static_cast<InstructionId>(log_.size() - 1);
}

bool Launch::has_reported(Fault fault, Site site, Site other) const {
  for (const Reported& past : reported_) {
    if (past.fault == fault && same(past.site, site) && same(past.other, other)) return true;
  }
  return false;
}

void Launch::report(Fault fault, const Instruction& culprit, Site other,
                    const std::string& detail) {
  if (!checked_ || has_reported(fault, culprit.site, other)) return;
  reported_.push_back({fault, culprit.site, other});
  driver_.report({message(fault, culprit, detail), culprit.site, false});
}

void Launch::abort(Fault fault, const Instruction& culprit, const std::string& detail) const {
  const Finding finding{message(fault, culprit, detail), culprit.site, true};
  driver_.report(finding);
  throw Error(finding.message);
}

std::string Launch::message(Fault fault, const Instruction& culprit,
                            const std::string& detail) const {
  return join({name(fault), " in kernel ", kernel_, ", block ", culprit.block, ": ",
               culprit.described(), " ", detail});
}

}  // namespace foothill::aicore
