#include "aicore/memory.h"

#include <array>
#include <cstring>

#include "aicore/text.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

/// Far beyond any memory, and near enough that sums of addresses never overflow.
constexpr std::int64_t kFarthest = std::int64_t{1} << 48;

}  // namespace

std::string_view name(Space space) {
  constexpr std::array kNames{"the unified buffer", "L1", "L0A", "L0B", "L0C", "global memory"};
  return kNames.at(static_cast<std::size_t>(space));
}

std::int64_t capacity(Space space, const Chip& chip) {
  const CoreMemories& core = chip.core;
  const std::array sizes{core.unified, core.l1, core.l0a, core.l0b, core.l0c, chip.memory_bytes};
  return sizes.at(static_cast<std::size_t>(space));
}

Position position_named(std::string_view word) {
  using enum Pipe;
  using enum Space;
  static constexpr std::array<std::string_view, 12> kNames{
      "GM", "VECIN", "VECOUT", "VECCALC", "A1", "B1", "C1", "TSCM", "A2", "B2", "CO1", "CO2"};
  static constexpr std::array<Position, kNames.size()> kPositions{{
      {kGlobal, kMte3, kMte2},
      {kUnified, kMte2, kV},
      {kUnified, kV, kMte3},
      {kUnified, kV, kV},
      {kL1, kMte2, kMte1},
      {kL1, kMte2, kMte1},
      {kL1, kMte2, kMte1},
      {kL1, kMte3, kMte1},
      {kL0A, kMte1, kM},
      {kL0B, kMte1, kM},
      {kL0C, kM, kFix},
      {kUnified, kV, kMte3},
  }};
  return kPositions.at(index_of("position", word, kNames));
}

void Memory::open(Run run) {
  std::erase_if(reachable, [&](const Run& other) {
    if (other.offset > run.offset + run.size || run.offset > other.offset + other.size)
      return false;
    const std::int64_t end = larger(run.offset + run.size, other.offset + other.size);
    run.offset = smaller(run.offset, other.offset);
    run.size = end - run.offset;
    return true;
  });
  reachable.push_back(run);
}

std::int64_t Tensor::size() const { return larger(end - address, 0) / size_of(type); }

Tensor Tensor::slice(std::int64_t offset, std::optional<std::int64_t> count) const {
  require_range("tensor", "the offset", offset, -kFarthest, kFarthest);
  require_range("tensor", "the size", count.value_or(0), 0, kFarthest);
  Tensor part = *this;
  part.address += offset * size_of(type);
  require_range("tensor", "the address", part.address, -kFarthest, kFarthest);
  if (!count) return part;
  part.begin = larger(begin, part.address);
  part.end = smaller(end, part.address + *count * size_of(type));
  return part;
}

Tensor Tensor::reinterpreted(Element other) const {
  Tensor same = *this;
  same.type = other;
  return same;
}

std::vector<Scalar> Tensor::peek(std::int64_t count) const {
  if (address < begin || end > memory->size) return {};
  return decode(gather(*this, Footprint(smaller(count, size()) * size_of(type))), type);
}

void Footprint::add(std::int64_t offset, std::int64_t size) {
  if (size <= 0) return;
  begin_ = runs_.empty() ? offset : smaller(begin_, offset);
  end_ = larger(end_, offset + size);
  size_ += size;
  if (!runs_.empty() && runs_.back().offset + runs_.back().size == offset) {
    runs_.back().size += size;
  } else {
    runs_.push_back({offset, size});
  }
}

void Footprint::add_rows(std::int64_t offset, std::int64_t rows, std::int64_t size,
                         std::int64_t pitch) {
  if (size == pitch) return add(offset, rows * size);
  for (std::int64_t row = 0; row < rows; ++row) add(offset + row * pitch, size);
}

std::vector<Piece> pieces_inside(const Tensor& tensor, const Footprint& footprint) {
  std::vector<Piece> pieces;
  pieces.reserve(footprint.runs().size());
  std::int64_t position = 0;
  for (const Run& run : footprint.runs()) {
    const std::int64_t start = tensor.address + run.offset;
    for (const Run& open : tensor.memory->reachable) {
      const std::int64_t begin = larger(start, open.offset);
      const std::int64_t end = smaller(start + run.size, open.offset + open.size);
      if (begin < end) pieces.push_back({begin, end - begin, position + begin - start});
    }
    position += run.size;
  }
  return pieces;
}

Bytes gather(const Tensor& tensor, const Footprint& footprint) {
  Bytes bytes(footprint.size(), kPoison);
  for (const Piece& piece : pieces_inside(tensor, footprint)) {
    std::memcpy(&bytes[piece.position], tensor.memory->data + piece.address, piece.size);
  }
  return bytes;
}

}  // namespace foothill::aicore
