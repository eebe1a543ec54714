// Plans one call of a fused loop: its steps, their registers, and the size of a block.

#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/elementwise/loop.h"
#include "kernels/elementwise/strip_steps.h"

namespace foothill::fusion {

/// Memory with as few axes of rows as its strides allow, and at least one.
struct RowWalk {
  StridedRows memory;
  RowAxes sizes;
  int axes;
};

/// An instruction, or what writes a result. Its operands are earlier steps.
struct LoopStep {
  Opcode code{};
  std::array<int, 3> in{-1, -1, -1};
  std::int64_t width = 1;
  std::int64_t first = 0;  ///< Of a slice.
  int variant = 0;
  bool is_bfloat16 = false;  ///< Whether its values have been rounded to that.
  int result = -1;           ///< If it is one, the step writes `in[0]` there, and has no code.
  UnaryStep unary = nullptr;
  BinaryStep binary = nullptr;
  Broadcast broadcast = Broadcast::kNeither;
  /// The same in every block, so a thread computes it once.
  bool is_invariant = false;
  /// The register, as an offset into a thread's floats.
  std::int64_t offset = 0;
  /// The walk of float32 memory that serves in place of the register, or -1.
  int home = -1;
};

struct Schedule {
  Schedule(Loop& loop, const StripTable& table);

  std::vector<LoopStep> steps;
  std::vector<RowWalk> walks;  ///< The inputs, and then the outputs.
  std::int64_t rows = 1;
  std::int64_t block_rows = 1;
  /// The width of the values that are cut into blocks of columns too, or -1 if rows stay whole.
  std::int64_t cut_width = -1;
  std::int64_t block_columns = 1;
  std::int64_t register_floats = 0;
  std::int64_t strip_floats = 0;  ///< Those of the largest register.
  double cycles_per_row = 0;
};

}  // namespace foothill::fusion
