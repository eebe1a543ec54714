// Memories, the tensors that point into them, and the bytes that an instruction touches.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "aicore/element.h"
#include "aicore/pipes.h"
#include "aicore/shadow.h"
#include "chip/chip.h"

namespace foothill::aicore {

/// The unit of copies, strides and alignment on the chip.
inline constexpr std::int64_t kBlockBytes = 32;

/// What memory that nobody wrote holds: NaN in every float type, and -1.
inline constexpr std::byte kPoison{0xFF};

enum class Space : std::uint8_t { kUnified, kL1, kL0A, kL0B, kL0C, kGlobal };
inline constexpr std::size_t kOnChipSpaces = 5;

std::string_view name(Space space);
std::int64_t capacity(Space space, const Chip& chip);

/// What a TPosition means: a memory, and the pipes that fill and drain a queue there.
struct Position {
  Space space;
  Pipe producer;
  Pipe consumer;
};
Position position_named(std::string_view word);

struct Run {
  std::int64_t offset;
  std::int64_t size;
};

/// One of a core's memories, or one allocation of the host's.
struct Memory {
  Space space = Space::kGlobal;
  std::uint64_t launch = 0;
  int block = 0;  ///< The owner, unless the memory is global.
  std::byte* data = nullptr;
  std::int64_t size = 0;
  /// Nothing outside these is ever touched. In global memory they are the kernel's arguments.
  std::vector<Run> reachable;
  /// From the first byte that has been written to the last.
  std::int64_t written_begin = INT64_MAX;
  std::int64_t written_end = 0;
  Bytes on_chip;
  Shadow shadow;

  /// Adds to what is reachable, merging the runs that meet.
  void open(Run run);
};

/// One of a queue's buffers.
struct Buffer {
  enum class State : std::uint8_t { kFree, kHeld, kQueued };

  std::int64_t address = 0;
  State state = State::kFree;
  std::int64_t lease = 0;   ///< How many times it has been freed.
  Instruction last_change;  ///< What put it in its state.
  Instruction last_free;
  Clock signal{};  ///< What its next user waits for.
};

/// Any address is allowed: it is an access that gets checked.
struct Tensor {
  std::shared_ptr<Memory> memory;
  Element type = Element::kUInt8;
  std::int64_t address = 0;  ///< Of element 0. All three count bytes from the memory's start.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::shared_ptr<Buffer> buffer = nullptr;  ///< If a queue gave it out.
  std::int64_t lease = 0;

  bool is_global() const { return memory->space == Space::kGlobal; }
  bool was_written() const { return memory->written_begin < end && begin < memory->written_end; }

  /// The elements from here to its end.
  std::int64_t size() const;

  /// The tensor that starts `offset` elements on, and holds at most `count`.
  Tensor slice(std::int64_t offset, std::optional<std::int64_t> count) const;

  Tensor reinterpreted(Element other) const;

  /// Up to `count` values, unseen by the checker: for debugging.
  std::vector<Scalar> peek(std::int64_t count) const;
};

/// Runs of bytes, counted from a tensor's element 0, in the order that their data travels.
class Footprint {
 public:
  Footprint() = default;
  explicit Footprint(std::int64_t size) { add(0, size); }

  void add(std::int64_t offset, std::int64_t size);
  void add_rows(std::int64_t offset, std::int64_t rows, std::int64_t size, std::int64_t pitch);

  const std::vector<Run>& runs() const { return runs_; }
  std::int64_t size() const { return size_; }
  std::int64_t begin() const { return begin_; }
  std::int64_t end() const { return end_; }

 private:
  std::vector<Run> runs_;
  std::int64_t size_ = 0;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
};

/// The part of a run that lies inside what is reachable.
struct Piece {
  std::int64_t address;
  std::int64_t size;
  std::int64_t position;  ///< Of its first byte in the data that travels.
};
std::vector<Piece> pieces_inside(const Tensor& tensor, const Footprint& footprint);

/// Other bytes read as poison.
Bytes gather(const Tensor& tensor, const Footprint& footprint);

}  // namespace foothill::aicore
