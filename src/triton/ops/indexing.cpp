// Operations that pick elements of a block: Triton's, and Ascend's slices and sort.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "support/check.h"
#include "support/integers.h"
#include "triton/ops/floats.h"
#include "triton/ops/operations.h"
#include "triton/rows.h"

namespace foothill::triton {
namespace {

/// Where a slice lies in a view.
struct Slice {
  Shape shape;
  std::int64_t offset = 0;
  PerAxis strides{};
  bool is_cut = false;  ///< Part of it lay outside the block, and has been left out.
};

/// The operands from `first` on are an offset and a step for each axis of the first operand.
Slice slice_of(const Frame& frame, const PerAxis& strides, const Shape& wanted, std::size_t first) {
  const Shape& whole = frame.type(0).shape;
  Slice slice{whole};
  for (int axis = 0; axis < whole.rank; ++axis) {
    const std::int64_t start = frame.operand(first + axis).base;
    const std::int64_t step = frame.operand(first + whole.rank + axis).base;
    const std::int64_t size = wanted.rank == 0 ? 1 : wanted[axis];
    const bool starts_inside = start >= 0 && start < whole[axis];
    const std::int64_t room = step > 0   ? ceil_div(whole[axis] - start, step)
                              : step < 0 ? start / -step + 1
                                         : size;
    slice.shape.sizes[axis] = starts_inside ? smaller(size, room) : 0;
    slice.offset += starts_inside ? start * strides[axis] : 0;
    slice.strides[axis] = step * strides[axis];
    if (slice.shape[axis] == size || std::exchange(slice.is_cut, true)) continue;
    frame.report(Fault::kOutOfBounds, "it takes " + std::to_string(size) + " from index " +
                                          std::to_string(start) + " on axis " +
                                          std::to_string(axis) + " of a block, which has " +
                                          std::to_string(whole[axis]));
  }
  return slice;
}

void extract_slice(Frame& frame) {
  const Type& type = frame.result_type();
  Value source = strided(frame.operand(0), frame.type(0));
  const Slice slice = slice_of(frame, source.strides, type.shape, 1);
  if (!slice.is_cut) {
    source.data += slice.offset;
    source.strides = type.shape.rank == 0 ? PerAxis{} : slice.strides;
    return frame.set_result(std::move(source));
  }
  Value result = copy_of(uniform(0), type);
  if (slice.shape.count() > 0) {
    copy_block(slice.shape, size_of(type.element), source.elements() + slice.offset, slice.strides,
               result.buffer.data(), result.strides);
  }
  frame.set_result(std::move(result));
}

void insert_slice(Frame& frame) {
  const Type& type = frame.result_type();
  const Value& whole = frame.operand(0);
  const Value part = strided(frame.operand(1), frame.type(1));
  // A loop that fills a block row by row must not copy all of it each time.
  const bool is_in_place =
      frame.may_overwrite(0) && is_dense(whole, type) && whole.data == whole.buffer.data();
  Value result = is_in_place ? whole : copy_of(whole, type);
  const Slice slice = slice_of(frame, result.strides, frame.type(1).shape, 2);
  if (slice.shape.count() > 0) {
    copy_block(slice.shape, size_of(type.element), part.elements(), part.strides,
               result.buffer.data() + slice.offset, slice.strides);
  }
  if (part.origin != whole.origin) result.origin = kNoOrigin;
  frame.set_result(std::move(result));
}

template <void (*kStep)(Frame&), std::size_t kBlocks>
Meaning slicing(const Operation& op) {
  const Type& whole = op.operand_types.at(0);
  const Type& part = kBlocks == 2 ? op.operand_types.at(1) : op.result_types.at(0);
  require(op.operand_types.size() == kBlocks + 2 * whole.shape.rank, op.name,
          " must have an offset and a stride for each axis");
  require(part.element == whole.element &&
              (part.shape.rank == whole.shape.rank || part.shape.rank == 0),
          op.name, ": the slice must have the block's type and number of axes");
  return {kStep};
}

Meaning gather(const Operation& op) {
  return {[axis = static_cast<int>(op.integer("axis"))](Frame& frame) {
    const Type& type = frame.result_type();
    const std::int64_t size = size_of(type.element);
    const std::int64_t length = frame.type(0).shape[axis];
    const Value source = strided(frame.operand(0), frame.type(0));
    const Value indices = frame.dense_operand(1);
    const Element index_type = frame.type(1).element;
    PerAxis strides = source.strides;
    const std::int64_t step = std::exchange(strides[axis], 0);

    Value result = allocate(type);
    result.origin = source.origin;
    std::optional<std::int64_t> stray;
    std::int64_t done = 0;
    Rows rows(type.shape, std::array<const PerAxis*, 1>{&strides});
    do {
      for (std::int64_t i = 0; i < rows.length(); ++i, ++done) {
        const std::int64_t index =
            read_element(indices.data + done * size_of(index_type), index_type);
        std::byte* out = result.buffer.data() + done * size;
        if (index >= 0 && index < length) {
          std::memcpy(out, source.elements() + rows.offset(0) + i * rows.step(0) + index * step,
                      size);
        } else {
          std::memset(out, 0, size);
          stray = stray.value_or(index);
        }
      }
    } while (rows.next());
    if (stray) {
      frame.report(Fault::kOutOfBounds, "it gathers index " + std::to_string(*stray) +
                                            " of an axis that has " + std::to_string(length));
    }
    frame.set_result(std::move(result));
  }};
}

/// Values that have no bin are not counted.
void histogram(Frame& frame) {
  const Type& type = frame.type(0);
  const Value values = frame.dense_operand(0);
  const Value mask = dense(frame.operand_count() > 1 ? frame.operand(1) : uniform(1),
                           {Element::kBool, type.shape});
  Value result = copy_of(uniform(0), frame.result_type());
  const std::int64_t bins = frame.result_type().shape.count();
  for (std::int64_t i = 0, count = type.shape.count(); i < count; ++i) {
    const std::int64_t bin = read_element(values.data + i * size_of(type.element), type.element);
    if (bin >= 0 && bin < bins) result.buffer.data<std::int32_t>()[bin] += mask.elements<bool>()[i];
  }
  frame.set_result(std::move(result));
}

/// An integer that orders as the element does. NaN comes last.
std::int64_t sort_key(std::int64_t bits, Element element, bool is_unsigned) {
  constexpr std::int64_t kSignBit = std::numeric_limits<std::int64_t>::min();
  if (!is_float(element)) return is_unsigned ? bits ^ kSignBit : bits;
  if (std::isnan(float_value(bits, element))) return ~kSignBit;
  return bits < 0 ? bits ^ ~kSignBit : bits;
}

/// Along the last axis. The further operands say whether it descends, and has no sign.
void sort(Frame& frame) {
  const Type& type = frame.result_type();
  const std::int64_t size = size_of(type.element);
  const std::int64_t length = type.shape[type.shape.rank - 1];
  const bool descends = frame.operand(1).base != 0;
  const bool is_unsigned = frame.operand(2).base != 0;
  Value result = copy_of(frame.operand(0), type);
  std::vector<std::pair<std::int64_t, std::int64_t>> row(length);
  for (std::int64_t first = 0; first < type.bytes(); first += length * size) {
    std::byte* elements = result.buffer.data() + first;
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t bits = read_element(elements + i * size, type.element);
      const std::int64_t key = sort_key(bits, type.element, is_unsigned);
      row[i] = {descends ? ~key : key, bits};
    }
    std::ranges::sort(row);
    for (std::int64_t i = 0; i < length; ++i)
      std::memcpy(elements + i * size, &row[i].second, size);
  }
  frame.set_result(std::move(result));
}

}  // namespace

Family indexing_operations() {
  return {
      {"tt.gather", gather},
      {"tt.histogram", plainly(histogram)},
      {"extern.extract_slice", slicing<extract_slice, 1>},
      {"extern.insert_slice", slicing<insert_slice, 2>},
      {"extern.sort", plainly(sort)},
  };
}

}  // namespace foothill::triton
