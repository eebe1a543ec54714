// A core's memories, and its accesses to them and to global memory.

#include "aicore/core.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>

#include "aicore/arithmetic.h"
#include "aicore/checker.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

/// How far a kernel may overrun a memory and still be run to its end.
constexpr std::int64_t kMaxOverrun = std::int64_t{16} << 20;

/// A block lets the others run after so many reads of global memory: it may be polling, even if it
/// writes meanwhile. A read that can have brought no news counts for more.
constexpr std::int64_t kReadsPerTurn = 20'000;
constexpr std::int64_t kIdleReadCost = 20;

bool is_inside(const Tensor& tensor, const Footprint& footprint, std::int64_t begin,
               std::int64_t end) {
  return footprint.size() == 0 ||
         (tensor.address + footprint.begin() >= begin && tensor.address + footprint.end() <= end);
}

std::string trespass(const char* argument, const Tensor& tensor, const Footprint& footprint) {
  const std::int64_t size = size_of(tensor.type);
  const std::int64_t start = tensor.address - tensor.begin;
  // A shift rounds down before the tensor's start too, where a division would round up.
  const int shift = std::countr_zero(static_cast<std::uint64_t>(size));
  return join({"elements ", (start + footprint.begin()) >> shift, " to ",
               (start + footprint.end() - 1) >> shift, " of ", argument, ", which has ",
               larger(tensor.end - tensor.begin, 0) / size});
}

Checker checker_for(Core& core, InstructionId id, const char* argument, const Tensor& tensor) {
  return {core.launch(),
          core.timeline(),
          id,
          argument,
          tensor,
          [&core](Fault fault, Text detail, Site other) { core.report(fault, detail, other); }};
}

}  // namespace

Atomic atomic_named(std::string_view word) {
  static constexpr std::array<std::string_view, 4> kNames{"none", "add", "max", "min"};
  return static_cast<Atomic>(index_of("atomic", word, kNames));
}

Core::Core(std::shared_ptr<Launch> launch, int block) : launch_(std::move(launch)), block_(block) {}

void Core::issue(const char* name, std::optional<Pipe> pipe) {
  instruction_ = {name,
                  launch_->driver().locate(),
                  block_,
                  launch_->phase(),
                  pipe.value_or(Pipe::kM),
                  pipe ? timeline_.advance(*pipe) : 0};
  instruction_id_ = 0;
  if (pipe) hold_up(*pipe);
}

InstructionId Core::logged() {
  if (instruction_id_ == 0) instruction_id_ = launch_->log(instruction_);
  return instruction_id_;
}

void Core::report(Fault fault, Text detail, Site other) {
  // It would only be a symptom of the error that is to come.
  if (std::ranges::any_of(early_waits_,
                          [](const EarlyWait& wait) { return wait.held_up.has_value(); }))
    return;
  launch_->report(fault, instruction_, other, join(detail));
}

void Core::abort(Fault fault, Text detail) const {
  launch_->abort(fault, instruction_, join(detail));
}

void Core::refuse(Text detail) const { aicore::refuse(instruction_.name, detail); }

void Core::require_range(const char* argument, std::int64_t value, std::int64_t lowest,
                         std::int64_t highest) const {
  aicore::require_range(instruction_.name, argument, value, lowest, highest);
}

void Core::require_type(const char* argument, const Tensor& tensor, ElementSet types) const {
  if (types.has(tensor.type)) return;
  refuse({argument, " must be ", types.listed(), ", but got ", name(tensor.type)});
}

void Core::check_alignment(const char* argument, const Tensor& tensor, std::int64_t bytes) {
  if (tensor.is_global() || tensor.address % bytes == 0) return;
  report(Fault::kMisaligned, {"needs ", argument, " on a ", bytes, "-byte boundary, but it is at ",
                              "byte ", tensor.address, " of ", name(tensor.memory->space)});
}

void Core::require_reach(const char* argument, const Tensor& tensor,
                         const Footprint& footprint) const {
  const Memory& memory = *tensor.memory;
  if (memory.launch != launch_->id() || (!tensor.is_global() && memory.block != block_)) {
    refuse({argument, " must be a tensor of this block, but got one of another block or launch"});
  }
  if (is_inside(tensor, footprint, 0, memory.size)) return;
  if (tensor.is_global() && footprint.size() <= kMaxOverrun) return;
  abort(Fault::kOutOfBounds, {"reaches ", trespass(argument, tensor, footprint), ", and leaves ",
                              tensor.is_global() ? "its allocation" : name(memory.space)});
}

void Core::check_access(const char* verb, const char* argument, const Tensor& tensor,
                        const Footprint& footprint) {
  require_reach(argument, tensor, footprint);
  if (!is_inside(tensor, footprint, tensor.begin, tensor.end)) {
    report(Fault::kOutOfBounds, {verb, " ", trespass(argument, tensor, footprint)});
  }
  const Buffer* buffer = tensor.buffer.get();
  if (buffer == nullptr) return;
  if (buffer->lease != tensor.lease) {
    report(Fault::kQueueMisuse, {verb, " ", argument, " after ", buffer->last_free.described()});
  } else if (buffer->state == Buffer::State::kQueued) {
    report(Fault::kQueueMisuse,
           {verb, " ", argument, " between ", buffer->last_change.described(), " and its de_que"});
  }
}

void Core::watch_for_polling(const Tensor& tensor, const Footprint& footprint) {
  if (polled_version_ != launch_->version()) polled_ = {};
  polled_version_ = launch_->version();
  const auto base = reinterpret_cast<std::uintptr_t>(tensor.memory->data);
  const bool is_news = polled_.insert(base + tensor.address + footprint.begin()).second;
  turn_spent_ += is_news ? 1 : kIdleReadCost;
  if (turn_spent_ < kReadsPerTurn) return;
  turn_spent_ = 0;
  launch_->driver().pause();
}

std::size_t Core::digest() const {
  std::size_t sum = 0;
  for (const auto& memory : memories_) {
    if (!memory) continue;
    const std::string_view bytes(reinterpret_cast<const char*>(memory->data), memory->size);
    sum = 31 * sum + std::hash<std::string_view>()(bytes);
  }
  return sum;
}

Bytes Core::read(const char* argument, const Tensor& tensor, const Footprint& footprint) {
  check_access("reads", argument, tensor, footprint);
  if (tensor.is_global() && instruction_.tick != 0) watch_for_polling(tensor, footprint);
  if (launch_->is_checked()) checker_for(*this, logged(), argument, tensor).read(footprint);
  return gather(tensor, footprint);
}

void Core::write(const char* argument, const Tensor& tensor, const Footprint& footprint, Bytes data,
                 Atomic atomic) {
  check_access("writes", argument, tensor, footprint);
  if (atomic != Atomic::kNone) {
    using enum Element;
    require_type("the destination of an atomic write", tensor,
                 {kInt8, kInt16, kInt32, kFloat16, kBFloat16, kFloat32});
    const Operation operation = atomic == Atomic::kAdd   ? Operation::kAdd
                                : atomic == Atomic::kMax ? Operation::kMax
                                                         : Operation::kMin;
    data = compute(operation, tensor.type, gather(tensor, footprint), data);
    instruction_.atomic = true;
    instruction_id_ = 0;
  }
  if (launch_->is_checked()) checker_for(*this, logged(), argument, tensor).write(footprint, &data);
  for (const Piece& piece : pieces_inside(tensor, footprint)) {
    std::byte* target = tensor.memory->data + piece.address;
    if (tensor.is_global() && std::memcmp(target, &data[piece.position], piece.size) != 0) {
      launch_->note_change();
    }
    std::memcpy(target, &data[piece.position], piece.size);
    tensor.memory->written_begin = smaller(tensor.memory->written_begin, piece.address);
    tensor.memory->written_end = larger(tensor.memory->written_end, piece.address + piece.size);
  }
}

void Core::spoil(const char* argument, const Tensor& tensor, const Footprint& footprint) {
  check_access("writes", argument, tensor, footprint);
  if (launch_->is_checked())
    checker_for(*this, logged(), argument, tensor).write(footprint, nullptr);
  for (const Piece& piece : pieces_inside(tensor, footprint)) {
    std::memset(tensor.memory->data + piece.address, std::to_integer<int>(kPoison), piece.size);
  }
}

Tensor Core::place(Space space, std::int64_t address, std::int64_t size) {
  if (space == Space::kGlobal) refuse({"the position must be on the chip, but got GM"});
  require_range("the address", address, 0, INT32_MAX);
  require_range("the size in bytes", size, 0, std::int64_t{1} << 48);
  const std::int64_t available = capacity(space, launch_->chip());
  const std::int64_t end = address + size;
  if (end > available) {
    const std::string detail = join({"needs ", end, " bytes of ", name(space), " in all, but ",
                                     launch_->chip().name, " has ", available});
    if (end > kMaxOverrun) abort(Fault::kOverflow, {detail});
    report(Fault::kOverflow, {detail});
  }
  auto& memory = memories_.at(static_cast<std::size_t>(space));
  if (!memory) {
    memory = std::make_shared<Memory>();
    memory->space = space;
    memory->launch = launch_->id();
    memory->block = block_;
  }
  memory->size = larger(memory->size, larger(available, end));
  memory->on_chip.resize(memory->size, kPoison);
  memory->data = memory->on_chip.data();
  memory->open({0, memory->size});
  return {memory, Element::kUInt8, address, address, end};
}

Tensor Core::reserve(Space space, std::int64_t size) {
  if (space == Space::kGlobal) refuse({"the position must be on the chip, but got GM"});
  std::int64_t& reserved = reserved_.at(static_cast<std::size_t>(space));
  Tensor tensor = place(space, reserved, round_up(size, kBlockBytes));
  reserved = tensor.end;
  return tensor;
}

void Core::reset_memories() {
  issue("reset");
  drain();
  check_buffers();
  reserved_ = {};
  for (const auto& memory : memories_) {
    if (memory) memory->shadow = {};
  }
}

void Core::set_atomic(Atomic atomic, std::optional<Element> type) {
  constexpr std::array kNames{"set_atomic_none", "set_atomic_add", "set_atomic_max",
                              "set_atomic_min"};
  issue(kNames.at(static_cast<std::size_t>(atomic)));
  atomic_ = atomic;
  atomic_type_ = type;
  atomic_setter_ = instruction_;
}

Atomic Core::atomic_for(const Tensor& destination) const {
  if (!destination.is_global() || atomic_ == Atomic::kNone) return Atomic::kNone;
  if (atomic_type_ && *atomic_type_ != destination.type) {
    refuse({"dst must be ", name(*atomic_type_), " after ", atomic_setter_.described(),
            ", but got ", name(destination.type)});
  }
  return atomic_;
}

}  // namespace foothill::aicore
