// Which elements a vector instruction touches. The unit takes 256 bytes of its widest operand in
// each repeat, as eight 32-byte blocks, and a mask says which of those lanes are active.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "aicore/core.h"

namespace foothill::aicore {

inline constexpr std::int64_t kRepeatBytes = 256;
inline constexpr std::int64_t kMaxRepeats = 255;

struct Extent {
  std::int64_t count = 0;  ///< Of all the elements, or with `repeats` of the first lanes of each.
  std::optional<std::int64_t> repeats;
  std::optional<std::array<std::uint64_t, 2>> mask;  ///< A bit for each lane, in place of `count`.
};

/// A tensor with its strides in blocks, or else a scalar.
struct Operand {
  Tensor tensor;
  std::int64_t block_stride = 1;
  std::int64_t repeat_stride = 8;
  std::optional<Scalar> scalar = std::nullopt;
};

/// Throws unless the tensor is where the vector unit can reach it, and checks its alignment.
void check_vector_operand(Core& core, const char* argument, const Tensor& tensor,
                          std::int64_t alignment = kBlockBytes);

/// The steps of one instruction: one for each repeat, because a repeat may read what the last one
/// wrote, or a single one for a count.
class Sweep {
 public:
  Sweep(Core& core, const Extent& extent, std::int64_t widest_bytes);

  std::int64_t steps() const { return steps_; }
  bool is_counted() const { return counted_; }
  /// The lanes of a repeat.
  std::int64_t width() const { return width_; }
  /// The active lanes of a step, as runs.
  const Footprint& lanes() const { return lanes_; }
  std::vector<std::int64_t> listed_lanes() const;

  /// The active elements. A scalar is repeated as `type`, which a tensor must have.
  Bytes read(const char* argument, const Operand& operand, Element type, std::int64_t step) const;
  void write(const Operand& dst, std::int64_t step, Bytes data) const;

 private:
  Footprint footprint(const char* argument, const Operand& operand, std::int64_t step) const;

  Core& core_;
  bool counted_;
  std::int64_t width_;
  std::int64_t steps_;
  Footprint lanes_;
};

}  // namespace foothill::aicore
