#include "triton/ops/access.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>

#include "support/check.h"
#include "triton/ops/layout.h"
#include "triton/ops/operations.h"
#include "triton/rows.h"

namespace foothill::triton {
namespace {

std::byte* bytes_at(std::int64_t address) { return std::bit_cast<std::byte*>(address); }

/// Such as "element 100 of out".
std::string described(const Frame& frame, const Memory::Storage& storage, std::int64_t address,
                      std::int64_t size) {
  if (storage.argument == kNoOrigin) return "address " + std::to_string(address);
  const std::int64_t start = frame.shared().memory.address_of(storage.argument);
  return "element " + std::to_string(wrapping_add(address, -start) / size) + " of " +
         frame.shared().argument_names[storage.argument];
}

void report_stray(const Frame& frame, Direction direction, const Memory::Storage& storage,
                  std::int64_t address, std::int64_t size) {
  std::string detail = direction == Direction::kRead ? "it reads " : "it writes ";
  detail += described(frame, storage, address, size);
  if (storage.argument == kNoOrigin) {
    detail += ", which no tensor holds";
  } else {
    const std::int64_t start = frame.shared().memory.address_of(storage.argument);
    detail += ", whose storage holds elements " +
              std::to_string((storage.extent.begin - start) / size) + " to " +
              std::to_string((storage.extent.end - start) / size - 1);
  }
  frame.report(Fault::kOutOfBounds, detail);
}

/// The part of an access that its mask leaves, where that is one strided view of memory.
struct Tile {
  Shape shape;
  Box box;
  std::byte* address;
  Memory::Storage storage;

  /// Where it starts in a block that has these strides.
  std::int64_t offset_in(const PerAxis& strides) const {
    return std::inner_product(strides.begin(), strides.end(), box.lower.begin(), std::int64_t{0});
  }
};

/// Nothing if the access is scattered, or strays. The mask must not be all false.
std::optional<Tile> tile_of(const Frame& frame, const Access& access) {
  const Value& pointers = access.pointers;
  if (!pointers.is_affine() || access.mask.form == Form::kView) return std::nullopt;
  const Shape& whole = access.type.shape;
  Tile tile{whole, access.mask.is_uniform() ? whole_box(whole) : access.mask.box(), nullptr, {}};
  for (int axis = 0; axis < whole.rank; ++axis) {
    tile.shape.sizes[axis] = tile.box.upper[axis] - tile.box.lower[axis];
  }
  const std::int64_t address = pointers.base + tile.offset_in(pointers.strides);
  const Range range = range_of(tile.shape, address, pointers.strides);
  tile.address = bytes_at(address);
  tile.storage = frame.shared().memory.storage(pointers.origin, range.least);
  const Extent& extent = tile.storage.extent;
  if (range.least < extent.begin || !extent.holds(range.greatest, size_of(access.type.element))) {
    return std::nullopt;
  }
  return tile;
}

bool is_all_false(const Value& mask) { return mask.is_uniform() && mask.base == 0; }

/// Writes the runs of one store, and reports its first race.
class Writer {
 public:
  Writer(const Frame& frame, const Access& access)
      : frame_(frame), origin_(access.pointers.origin), size_(size_of(access.type.element)) {}

  void write(std::byte* to, const std::byte* from, std::int64_t count) {
    WriteLedger* ledger = frame_.shared().ledger;
    if (ledger == nullptr) {
      std::memcpy(to, from, count * size_);
    } else if (const auto conflict = ledger->write(frame_.program(), to, from, count * size_)) {
      if (!std::exchange(has_reported_, true)) report(*conflict);
    }
  }

 private:
  void report(const WriteLedger::Conflict& conflict) const {
    const Memory::Storage storage = frame_.shared().memory.storage(origin_, conflict.address);
    frame_.report(Fault::kRace, "it and program " + frame_.described(conflict.program) +
                                    " write different values to " +
                                    described(frame_, storage, conflict.address, size_));
  }

  const Frame& frame_;
  int origin_;
  std::int64_t size_;
  bool has_reported_ = false;
};

void store_tile(const Frame& frame, const Access& access, const Tile& tile, const Value& values) {
  const std::int64_t size = size_of(access.type.element);
  const PerAxis& strides = access.pointers.strides;
  frame.shared().memory.note_written(tile.storage);

  // In the order of memory, a transposed store has long runs too.
  AxisMap axes{};
  std::iota(axes.begin(), axes.end(), 0);
  for (int axis = 0; axis + 1 < tile.shape.rank; ++axis) {
    if (strides[axis] == size) std::swap(axes[axis], axes[tile.shape.rank - 1]);
  }
  const Type type{access.type.element, permuted(tile.shape, axes)};
  const PerAxis target = rearranged(access.pointers, type.shape, axes).strides;
  Value source = strided(values, access.type);
  source.data += tile.offset_in(source.strides);
  source = rearranged(source, type.shape, axes);

  Rows rows(type.shape, std::array<const PerAxis*, 2>{&source.strides, &target});
  if (rows.step(1) == size && rows.step(0) != size) {
    source = copy_of(source, type);
    rows = Rows(type.shape, std::array<const PerAxis*, 2>{&source.strides, &target});
  }
  const std::int64_t run = rows.step(1) == size ? rows.length() : 1;
  Writer writer(frame, access);
  do {
    for (std::int64_t i = 0; i < rows.length(); i += run) {
      writer.write(tile.address + rows.offset(1) + i * rows.step(1),
                   source.elements() + rows.offset(0) + i * rows.step(0), run);
    }
  } while (rows.next());
}

/// The operand `i` if there is one, and else `absent`.
const Value& operand_or(const Frame& frame, std::size_t i, const Value* absent) {
  return i < frame.operand_count() ? frame.operand(i) : *absent;
}

void require_one_shape(const Operation& op, const Type& type) {
  for (const Type& operand : op.operand_types) {
    require(operand.shape == type.shape, "the operands of ", op.name, " must have one shape");
  }
}

Meaning load_operation(const Operation& op) {
  require_one_shape(op, op.result_types.at(0));
  require_mask(op, 1);
  const auto step = [all = uniform(1), zero = uniform(0)](Frame& frame) {
    const Access access{frame.result_type(), frame.operand(0), operand_or(frame, 1, &all)};
    frame.set_result(load(frame, access, operand_or(frame, 2, &zero)));
  };
  // A volatile load is there to see another program's store.
  return {step, op.integer("isVolatile") != 0 ? Effect::kOrdered : Effect::kReads};
}

Meaning store_operation(const Operation& op) {
  require_one_shape(op, op.operand_types.at(1));
  require_mask(op, 2);
  return {[all = uniform(1)](Frame& frame) {
            prepare_to_write(frame, frame.operand(0));
            store(frame, {frame.type(1), frame.operand(0), operand_or(frame, 2, &all)},
                  frame.operand(1));
          },
          Effect::kWrites};
}

}  // namespace

void for_each_run(const Frame& frame, const Access& access, Direction direction,
                  const RunVisitor& visit) {
  const Shape& shape = access.type.shape;
  const std::int64_t size = size_of(access.type.element);
  const Value pointers = dense(access.pointers, {Element::kPointer, shape});
  const Value mask = dense(access.mask, {Element::kBool, shape});
  const auto* addresses = pointers.elements<std::int64_t>();
  const bool* is_wanted = mask.elements<bool>();

  Memory& memory = frame.shared().memory;
  Memory::Storage storage;
  bool has_strayed = false;
  for (std::int64_t next = 0, count = shape.count(); next < count;) {
    const std::int64_t first = next++;
    if (!is_wanted[first]) continue;
    const std::int64_t address = addresses[first];
    if (!storage.extent.holds(address, size)) {
      const Memory::Storage found = memory.storage(pointers.origin, address);
      if (!found.extent.holds(address, size)) {
        if (!std::exchange(has_strayed, true)) report_stray(frame, direction, found, address, size);
        continue;
      }
      storage = found;
      if (direction == Direction::kWrite) memory.note_written(storage);
    }
    for (std::int64_t expected = address + size, last = storage.extent.end - size;
         next < count && addresses[next] == expected && is_wanted[next] && expected <= last;
         expected += size) {
      ++next;
    }
    visit(first, bytes_at(address), next - first);
  }
}

void require_mask(const Operation& op, std::size_t i) {
  if (i >= op.operand_types.size()) return;
  require(op.operand_types[i] == Type{Element::kBool, op.operand_types[0].shape}, "the mask of ",
          op.name, " must be boolean, and have the shape of the pointers");
}

void prepare_to_write(Frame& frame, const Value& pointers) {
  constexpr Extent kEverywhere{0, std::numeric_limits<std::int64_t>::max()};
  const int origin = pointers.origin;
  frame.detach_from(origin == kNoOrigin ? kEverywhere
                                        : frame.shared().memory.storage(origin, 0).extent);
}

Value load(const Frame& frame, const Access& access, const Value& other) {
  if (is_all_false(access.mask)) return other;
  const std::int64_t size = size_of(access.type.element);
  const std::optional<Tile> tile = tile_of(frame, access);
  if (tile && access.mask.is_uniform()) {
    return {.form = Form::kView, .data = tile->address, .strides = access.pointers.strides};
  }
  Value result = allocate(access.type);
  std::byte* out = result.buffer.data();
  if (tile && other.is_uniform() && is_row_major(tile->shape, result.strides, size)) {
    const std::int64_t first = tile->offset_in(result.strides) / size;
    const std::int64_t end = first + tile->shape.count();
    fill_elements(other.elements(), size, out, first);
    fill_elements(other.elements(), size, out + end * size, access.type.shape.count() - end);
  } else {
    write_elements(other, access.type, out);
  }
  if (tile) {
    copy_block(tile->shape, size, tile->address, access.pointers.strides,
               out + tile->offset_in(result.strides), result.strides);
  } else {
    for_each_run(frame, access, Direction::kRead,
                 [=](std::int64_t position, const std::byte* address, std::int64_t count) {
                   std::memcpy(out + position * size, address, count * size);
                 });
  }
  return result;
}

void store(const Frame& frame, const Access& access, const Value& values) {
  if (is_all_false(access.mask)) return;
  if (const std::optional<Tile> tile = tile_of(frame, access)) {
    return store_tile(frame, access, *tile, values);
  }
  const Value source = dense(values, access.type);
  const std::int64_t size = size_of(access.type.element);
  Writer writer(frame, access);
  for_each_run(frame, access, Direction::kWrite,
               [&](std::int64_t position, std::byte* address, std::int64_t count) {
                 writer.write(address, source.data + position * size, count);
               });
}

Family access_operations() { return {{"tt.load", load_operation}, {"tt.store", store_operation}}; }

}  // namespace foothill::triton
