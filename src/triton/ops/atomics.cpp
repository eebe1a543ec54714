// Atomic operations. A kernel that has one runs its programs in order on one thread, so these need
// no atomic instructions, and float sums do not depend on the number of threads.

#include <array>
#include <cstring>

#include "support/check.h"
#include "triton/ops/access.h"
#include "triton/ops/elementwise.h"

namespace foothill::triton {
namespace {

/// Calls `update(position, address, count)` on each run, and gives what the runs held before.
void update_runs(Frame& frame, const Value& mask, const RunVisitor& update) {
  const Type& type = frame.result_type();
  const std::int64_t size = size_of(type.element);
  Value before = copy_of(uniform(0), type);
  for_each_run(frame, {type, frame.operand(0), mask}, Direction::kWrite,
               [&](std::int64_t position, std::byte* address, std::int64_t count) {
                 std::memcpy(before.buffer.data() + position * size, address, count * size);
                 update(position, address, count);
               });
  frame.set_result(std::move(before));
}

void require_like_result(const Operation& op, std::size_t operand) {
  require(op.operand_types.at(0).shape == op.result_types.at(0).shape &&
              op.operand_types.at(operand) == op.result_types[0],
          "the values of ", op.name, " must have the shape and the type of what they replace");
}

/// Nothing for an exchange.
std::optional<Function> function_of(std::int64_t code, Element element) {
  struct Names {
    std::string_view integers = {};
    std::string_view floats = {};
  };
  static constexpr std::array<Names, 10> kNames{{{},
                                                 {"arith.andi"},
                                                 {"arith.ori"},
                                                 {"arith.xori"},
                                                 {"arith.addi"},
                                                 {{}, "arith.addf"},
                                                 {"arith.maxsi", "arith.maximumf"},
                                                 {"arith.minsi", "arith.minimumf"},
                                                 {"arith.maxui"},
                                                 {"arith.minui"}}};
  if (code == std::ssize(kNames)) return std::nullopt;
  const std::optional<Function> function =
      is_float(element) ? commutative_float_function(kNames.at(code).floats, element)
                        : commutative_integer_function(kNames.at(code).integers, element);
  require(function.has_value(), "this atomic operation takes integers, but got floats");
  return function;
}

Meaning read_modify_write(const Operation& op) {
  require_like_result(op, 1);
  require_mask(op, 2);
  const Element element = op.result_types[0].element;
  const std::int64_t size = size_of(element);
  return {[=, function = function_of(op.integer("atomic_rmw_op"), element)](Frame& frame) {
            prepare_to_write(frame, frame.operand(0));
            const Value values = frame.dense_operand(1);
            update_runs(frame, frame.operand_count() > 2 ? frame.operand(2) : uniform(1),
                        [&](std::int64_t position, std::byte* address, std::int64_t count) {
                          const std::byte* given = values.data + position * size;
                          if (function) {
                            combine_elements(frame.table(), *function, element, address, given,
                                             address, count);
                          } else {
                            std::memcpy(address, given, count * size);
                          }
                        });
          },
          Effect::kOrdered};
}

void swap_if_equal(Frame& frame) {
  prepare_to_write(frame, frame.operand(0));
  const std::int64_t size = size_of(frame.result_type().element);
  const Value expected = frame.dense_operand(1);
  const Value values = frame.dense_operand(2);
  update_runs(frame, uniform(1),
              [&](std::int64_t position, std::byte* address, std::int64_t count) {
                for (std::int64_t at = position * size; count-- > 0; at += size, address += size) {
                  if (std::memcmp(address, expected.data + at, size) == 0) {
                    std::memcpy(address, values.data + at, size);
                  }
                }
              });
}

Meaning compare_and_swap(const Operation& op) {
  require_like_result(op, 1);
  require_like_result(op, 2);
  return {swap_if_equal, Effect::kOrdered};
}

}  // namespace

Family atomic_operations() {
  return {{"tt.atomic_rmw", read_modify_write}, {"tt.atomic_cas", compare_and_swap}};
}

}  // namespace foothill::triton
