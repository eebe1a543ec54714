// The vector unit's instructions.

#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "aicore/arithmetic.h"
#include "aicore/sweep.h"

namespace foothill::aicore {

/// An instruction that works lane by lane on one type, by its name in the language.
void elementwise(Core& core, std::string_view instruction, const Operand& dst, const Operand& a,
                 const std::optional<Operand>& b, const Extent& extent);

void cast(Core& core, const Operand& dst, const Operand& src, Rounding rounding,
          const Extent& extent);

/// Writes a bit for each lane, lowest first. Inactive lanes give 0.
void compare(Core& core, const Tensor& dst, const Operand& a, const Operand& b,
             Comparison comparison, const Extent& extent);

/// Takes `a` where a bit is set, and otherwise `b`. With `same_bits`, every repeat uses the
/// first's.
void select(Core& core, const Operand& dst, const Tensor& bits, const Operand& a, const Operand& b,
            bool same_bits, const Extent& extent);

/// Each repeat fills eight blocks of `dst`, each with one element of `src`.
void broadcast_blocks(Core& core, const Operand& dst, const Tensor& src, std::int64_t repeats);

/// `first`, `first + 1` and so on.
void count_up(Core& core, const Tensor& dst, Scalar first, std::int64_t count);

/// reduce_sum, reduce_max or reduce_min: one result for all the repeats, and then its index if
/// asked. What `work` held is lost.
void reduce(Core& core, std::string_view instruction, const Tensor& dst, const Operand& src,
            const Tensor& work, bool with_index, const Extent& extent);

/// What whole_reduce_max and whole_reduce_min write for each repeat.
enum class ReduceOrder : std::uint8_t { kValueIndex, kIndexValue, kValue, kIndex };
ReduceOrder reduce_order_named(std::string_view word);

/// A result for each repeat (whole_reduce_*), block (block_reduce_*) or pair (pair_reduce_sum).
/// `dst_stride` counts the results of one repeat as 1.
void reduce_groups(Core& core, std::string_view instruction, const Tensor& dst,
                   std::int64_t dst_stride, const Operand& src, ReduceOrder order,
                   const Extent& extent);

}  // namespace foothill::aicore
