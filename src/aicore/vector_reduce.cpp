#include "aicore/vector.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

using enum Operation;

enum class Group : std::uint8_t { kAll, kRepeat, kBlock, kPair };

struct Reduction {
  const char* name;
  Operation operation;
  Group group;
};

constexpr std::array kReductions{
    Reduction{"reduce_sum", kAdd, Group::kAll},
    Reduction{"reduce_max", kMax, Group::kAll},
    Reduction{"reduce_min", kMin, Group::kAll},
    Reduction{"whole_reduce_sum", kAdd, Group::kRepeat},
    Reduction{"whole_reduce_max", kMax, Group::kRepeat},
    Reduction{"whole_reduce_min", kMin, Group::kRepeat},
    Reduction{"block_reduce_sum", kAdd, Group::kBlock},
    Reduction{"block_reduce_max", kMax, Group::kBlock},
    Reduction{"block_reduce_min", kMin, Group::kBlock},
    Reduction{"pair_reduce_sum", kAdd, Group::kPair},
};

const Reduction& issue_reduction(Core& core, std::string_view instruction, const Tensor& dst) {
  for (const Reduction& known : kReductions) {
    if (known.name != instruction) continue;
    core.issue(known.name, Pipe::kV);
    core.require_type("dst", dst, {Element::kFloat16, Element::kFloat32});
    return known;
  }
  refuse(instruction, {"no such instruction"});
}

/// The result for some values. An index is an integer in the bits of an element.
Bytes fold(Operation operation, Element type, const Floats& values, const Integers& indices,
           ReduceOrder order) {
  if (operation == kAdd) return from_floats({tree_sum(values, type)}, type);
  const std::int64_t best = find_extreme(values, operation == kMax);
  const std::int64_t value = to_integers(from_floats({values[best]}, type), type)[0];
  const std::int64_t index = indices[best];
  const std::array<Integers, 4> orders{{{value, index}, {index, value}, {value}, {index}}};
  return from_integers(orders.at(static_cast<std::size_t>(order)), type);
}

}  // namespace

ReduceOrder reduce_order_named(std::string_view word) {
  static constexpr std::array<std::string_view, 4> kNames{"ORDER_VALUE_INDEX", "ORDER_INDEX_VALUE",
                                                          "ORDER_ONLY_VALUE", "ORDER_ONLY_INDEX"};
  return static_cast<ReduceOrder>(index_of("order", word, kNames));
}

void reduce(Core& core, std::string_view instruction, const Tensor& dst, const Operand& src,
            const Tensor& work, bool with_index, const Extent& extent) {
  const Reduction& kind = issue_reduction(core, instruction, dst);
  const std::int64_t size = size_of(dst.type);
  core.require_type("work", work, {dst.type});
  check_vector_operand(core, "dst", dst, size);
  check_vector_operand(core, "work", work);
  const Sweep sweep(core, extent, size);
  if (sweep.steps() == 0) core.refuse({"there must be an element to reduce, but there is none"});
  const Integers lanes = sweep.listed_lanes();
  Floats values;
  Integers indices;
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    const Floats part = to_floats(sweep.read("src", src, dst.type, step), dst.type);
    values.insert(values.end(), part.begin(), part.end());
    for (const std::int64_t lane : lanes) indices.push_back(step * sweep.width() + lane);
  }
  const Bytes result = fold(kind.operation, dst.type, values, indices,
                            with_index ? ReduceOrder::kValueIndex : ReduceOrder::kValue);
  const std::int64_t repeats = ceil_div(indices.back() + 1, sweep.width());
  core.spoil("work", work, Footprint(repeats * std::ssize(result)));
  core.write("dst", dst, Footprint(std::ssize(result)), result);
}

void reduce_groups(Core& core, std::string_view instruction, const Tensor& dst,
                   std::int64_t dst_stride, const Operand& src, ReduceOrder order,
                   const Extent& extent) {
  const Reduction& kind = issue_reduction(core, instruction, dst);
  core.require_range("dst_rep_stride", dst_stride, 0, UINT16_MAX);
  const std::int64_t size = size_of(dst.type);
  const Sweep sweep(core, extent, size);
  const std::int64_t group_lanes = kind.group == Group::kPair    ? 2
                                   : kind.group == Group::kBlock ? kBlockBytes / size
                                                                 : sweep.width();
  const std::int64_t groups = sweep.width() / group_lanes;
  check_vector_operand(core, "dst", dst, smaller(groups * size, kBlockBytes));
  const Integers lanes = sweep.listed_lanes();
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    const Floats values = to_floats(sweep.read("src", src, dst.type, step), dst.type);
    Footprint places;
    Bytes results;
    for (std::int64_t first = 0, last = 0; first < std::ssize(lanes); first = last) {
      const std::int64_t group = lanes[first] / group_lanes;
      while (last < std::ssize(lanes) && lanes[last] / group_lanes == group) ++last;
      const Bytes result =
          fold(kind.operation, dst.type, {values.begin() + first, values.begin() + last},
               {lanes.begin() + first, lanes.begin() + last}, order);
      places.add((step * dst_stride * groups + group) * std::ssize(result), std::ssize(result));
      results.insert(results.end(), result.begin(), result.end());
    }
    core.write("dst", dst, places, std::move(results));
  }
}

}  // namespace foothill::aicore
