#include "kernels/elementwise/schedule.h"

#include <algorithm>

#include "support/integers.h"

namespace foothill::fusion {
namespace {

/// The floats of all registers together, which leave some of L1 to what passes through it.
constexpr std::int64_t kBlockFloats = 6144;
/// Fewer floats in a register would not pay for a step's call.
constexpr std::int64_t kMinStripFloats = 512;
/// A row this wide pays for a call of its own. A narrower one takes an expanded operand.
constexpr std::int64_t kMinRowByRow = 64;
constexpr std::int64_t kLineFloats = 16;
/// The rows of a block whose input is column-major, so that it uses whole cache lines.
constexpr std::int64_t kTransposedRows = 32;

/// The width of every value that has several columns, if each column is computed on its own. Or -1.
std::int64_t independent_width(const Loop& loop) {
  if (std::ranges::any_of(loop.program.instructions(), &Instruction::needs_whole_rows)) return -1;
  std::int64_t width = -1;
  for (const Columns& columns : loop.columns) {
    if (columns.width == 1) continue;
    if (columns.width == 0 || (width > 0 && columns.width != width)) return -1;
    width = columns.width;
  }
  return width;
}

/// Whether the innermost axis of the rows carries on the columns of every input and output.
bool rows_continue_columns(const Loop& loop, std::int64_t width) {
  const auto continues = [&](const StridedRows& memory) {
    return loop.sizes[0] == 1 || memory.row_strides[0] == width * memory.column_stride;
  };
  for (std::size_t i = 0; i < loop.outputs.size(); ++i) {
    const auto [value, sink] = loop.program.results()[i];
    const bool is_total = sink == Sink::kSum || sink == Sink::kMean;
    if (loop.columns[value].width != width) return false;
    if (!is_total && (sink != Sink::kElements || !continues(loop.outputs[i]))) return false;
  }
  return std::ranges::all_of(loop.inputs, continues);
}

/// Makes rows as long as they can be, and returns their width.
std::int64_t merge_rows_into_columns(Loop& loop, std::int64_t width) {
  const auto drop_innermost = [](RowAxes& axes, std::int64_t filler) {
    std::shift_left(axes.begin(), axes.end(), 1);
    axes.back() = filler;
  };
  const auto has_rows = [&] {
    return std::ranges::any_of(loop.sizes, [](std::int64_t size) { return size > 1; });
  };
  while (has_rows() && loop.sizes[0] > 0 && rows_continue_columns(loop, width)) {
    for (Columns& columns : loop.columns) {
      if (columns.width == width) columns.width *= loop.sizes[0];
    }
    width *= loop.sizes[0];
    drop_innermost(loop.sizes, 1);
    for (StridedRows& memory : loop.inputs) drop_innermost(memory.row_strides, 0);
    for (StridedRows& memory : loop.outputs) drop_innermost(memory.row_strides, 0);
  }
  return width;
}

RowWalk walk_of(const StridedRows& memory, const RowAxes& sizes) {
  RowWalk walk{{memory.data, memory.dtype, {}, memory.column_stride}, {1}, 0};
  RowAxes& strides = walk.memory.row_strides;
  for (int axis = 0; axis < kMaxRowAxes; ++axis) {
    if (sizes[axis] == 1) continue;
    const int last = walk.axes - 1;
    if (last >= 0 && memory.row_strides[axis] == strides[last] * walk.sizes[last]) {
      walk.sizes[last] *= sizes[axis];
    } else {
      walk.sizes[walk.axes] = sizes[axis];
      strides[walk.axes++] = memory.row_strides[axis];
    }
  }
  walk.axes = std::max(walk.axes, 1);
  return walk;
}

bool is_column_major(const RowWalk& walk) {
  return walk.memory.column_stride > 1 && walk.memory.row_strides[0] == 1;
}

bool rounds_to_bfloat16(const Instruction& instruction) {
  if (instruction.code == Opcode::kBinary) {
    return instruction.precision == DType::kBFloat16 &&
           static_cast<BinaryOp>(instruction.variant) <= BinaryOp::kDivide;
  }
  return instruction.code == Opcode::kUnary &&
         static_cast<UnaryOp>(instruction.variant) == UnaryOp::kToBFloat16;
}

/// Turns instructions into steps, and adds those that broadcast and that write.
class StepList {
 public:
  StepList(const Loop& loop, const StripTable& table, Schedule& schedule)
      : table_(table), schedule_(schedule), steps_(schedule.steps) {
    const std::vector<Instruction>& instructions = loop.program.instructions();
    const std::vector<Result>& results = loop.program.results();
    steps_.reserve(instructions.size() + results.size());
    step_of_.reserve(instructions.size());
    for (int value = 0; value < std::ssize(instructions); ++value) {
      step_of_.push_back(translate(instructions[value], loop.columns[value]));
      for (int i = 0; i < std::ssize(results); ++i) {
        if (results[i].value != value) continue;
        const int source = step_of_.back();
        steps_.push_back({.in = {source, -1, -1}, .width = steps_[source].width, .result = i});
      }
    }
  }

 private:
  int translate(const Instruction& instruction, Columns columns) {
    LoopStep step{.code = instruction.code,
                  .width = columns.width,
                  .first = columns.first,
                  .variant = instruction.variant,
                  .is_bfloat16 = rounds_to_bfloat16(instruction)};
    const std::span<const int> operands = instruction.matrices();
    for (std::size_t i = 0; i < operands.size(); ++i) step.in[i] = step_of_[operands[i]];
    if (step.code == Opcode::kExpand) return expanded(step.in[0], step.width);
    if (step.code == Opcode::kBinary) {
      step.broadcast = stays_narrow(step.in[0], step.width)   ? Broadcast::kLeft
                       : stays_narrow(step.in[1], step.width) ? Broadcast::kRight
                                                              : Broadcast::kNeither;
      const auto op = static_cast<BinaryOp>(step.variant);
      step.binary = table_.binary(op, step.broadcast, instruction.precision);
    } else if (step.code == Opcode::kUnary) {
      step.unary = table_.unary(static_cast<UnaryOp>(step.variant));
    }
    if (!instruction.needs_whole_rows() && step.broadcast == Broadcast::kNeither) {
      for (std::size_t i = 0; i < operands.size(); ++i) {
        step.in[i] = expanded(step.in[i], step.width);
      }
    }
    return append(step);
  }

  bool stays_narrow(int operand, std::int64_t width) const {
    return steps_[operand].width != width &&
           (steps_[operand].is_invariant || width >= kMinRowByRow);
  }

  int expanded(int operand, std::int64_t width) {
    if (steps_[operand].width == width) return operand;
    return append({.code = Opcode::kExpand, .in = {operand, -1, -1}, .width = width});
  }

  int append(LoopStep step) {
    const auto is_invariant = [&](int operand) {
      return operand < 0 || steps_[operand].is_invariant;
    };
    step.is_invariant = std::ranges::all_of(step.in, is_invariant);
    if (step.code == Opcode::kInput) {
      step.is_invariant = schedule_.walks[step.variant].memory.row_strides == RowAxes{};
    }
    if (step.width == schedule_.cut_width) step.is_invariant = false;
    steps_.push_back(step);
    return static_cast<int>(steps_.size() - 1);
  }

  const StripTable& table_;
  const Schedule& schedule_;
  std::vector<LoopStep>& steps_;
  std::vector<int> step_of_;
};

/// Leaves the number of each step's register in its `offset`, and returns the registers' widths. A
/// step may take the register of an operand that it is the last to read.
std::vector<std::int64_t> allocate_registers(std::vector<LoopStep>& steps) {
  std::vector<std::int64_t> last_use(steps.size());
  for (std::int64_t i = 0; i < std::ssize(steps); ++i) {
    last_use[i] = i;
    for (const int operand : steps[i].in) {
      if (operand >= 0) last_use[operand] = i;
    }
  }
  std::vector<std::int64_t> widths;
  std::vector<std::int64_t> busy_until;
  for (std::int64_t i = 0; i < std::ssize(steps); ++i) {
    LoopStep& step = steps[i];
    if (step.result >= 0) continue;
    const auto suits = [&](std::size_t r) {
      return !step.is_invariant && widths[r] == step.width && busy_until[r] <= i &&
             (busy_until[r] < i || step.code != Opcode::kConcat);
    };
    std::size_t chosen = 0;
    while (chosen < widths.size() && !suits(chosen)) ++chosen;
    if (chosen == widths.size()) {
      widths.push_back(step.width);
      busy_until.push_back(0);
    }
    busy_until[chosen] = step.is_invariant ? std::ssize(steps) : last_use[i];
    step.offset = static_cast<std::int64_t>(chosen);
  }
  return widths;
}

void size_blocks(Schedule& schedule, const std::vector<std::int64_t>& widths, bool transposes) {
  std::int64_t widest = 1;
  std::int64_t together = 0;
  for (const std::int64_t width : widths) {
    widest = larger(widest, width);
    together += width;
  }
  const std::int64_t strip =
      larger(kBlockFloats / ceil_div(larger(together, 1), widest), kMinStripFloats);
  if (schedule.cut_width < 0) {
    schedule.block_rows = strip / widest;
    if (transposes && widest <= kMinStripFloats) {
      schedule.block_rows = larger(schedule.block_rows, kTransposedRows);
    }
  } else {
    schedule.block_rows = transposes ? kTransposedRows : 1;
    const std::int64_t pieces = ceil_div(widest, larger(strip / schedule.block_rows, kMinRowByRow));
    schedule.block_columns = smaller(piece_size(widest, pieces, kMinRowByRow), widest);
    schedule.block_rows = larger(schedule.block_rows, strip / schedule.block_columns);
  }
  schedule.block_rows = larger(smaller(schedule.block_rows, schedule.rows), 1);
}

void place_registers(Schedule& schedule, std::vector<std::int64_t> widths) {
  for (std::int64_t& entry : widths) {
    const std::int64_t columns = entry == schedule.cut_width ? schedule.block_columns : entry;
    entry = schedule.register_floats;
    schedule.register_floats += round_up(columns * schedule.block_rows, kLineFloats);
    schedule.strip_floats = larger(schedule.strip_floats, columns * schedule.block_rows);
  }
  for (LoopStep& step : schedule.steps) {
    if (step.result < 0) step.offset = widths[step.offset];
  }
}

/// Where a block of float32 memory is a strip already, steps read it or write it in place.
void find_homes(Schedule& schedule, const Loop& loop) {
  const bool is_cut = schedule.block_columns < schedule.cut_width;
  const auto is_strip = [&](int index, std::int64_t width) {
    const auto& [memory, sizes, axes] = schedule.walks[index];
    const bool follows = axes == 1 && memory.row_strides[0] == width && !is_cut;
    return memory.dtype == DType::kFloat32 && (memory.column_stride == 1 || width == 1) &&
           (schedule.block_rows == 1 || follows);
  };
  for (LoopStep& step : schedule.steps) {
    if (step.result < 0) {
      if (step.code == Opcode::kInput && is_strip(step.variant, step.width))
        step.home = step.variant;
      continue;
    }
    LoopStep& source = schedule.steps[step.in[0]];
    const int walk = static_cast<int>(loop.inputs.size()) + step.result;
    const bool is_shared_by_blocks = is_cut && step.width == 1;
    if (loop.program.results()[step.result].sink == Sink::kElements && source.home < 0 &&
        source.code > Opcode::kNumber && source.code != Opcode::kExpand && !source.is_invariant &&
        !is_shared_by_blocks && is_strip(walk, step.width)) {
      source.home = step.home = walk;
    }
  }
}

double cycles_per_element(const LoopStep& step) {
  const auto op = static_cast<UnaryOp>(step.variant);
  const bool is_elementary = step.unary != nullptr && op >= UnaryOp::kSqrt && op <= UnaryOp::kSilu;
  const bool is_gelu = step.code == Opcode::kGelu || step.code == Opcode::kGeluBackward;
  return is_elementary || is_gelu ? 1.5 : 0.2;
}

}  // namespace

Schedule::Schedule(Loop& loop, const StripTable& table) {
  std::int64_t width = independent_width(loop);
  if (width > 0) width = merge_rows_into_columns(loop, width);
  for (const std::int64_t size : loop.sizes) rows *= size;
  walks.reserve(loop.inputs.size() + loop.outputs.size());
  for (const StridedRows& memory : loop.inputs) walks.push_back(walk_of(memory, loop.sizes));
  const bool transposes = std::ranges::any_of(walks, is_column_major);
  for (const StridedRows& memory : loop.outputs) walks.push_back(walk_of(memory, loop.sizes));
  if (width > (transposes ? kMinRowByRow : 2 * kMinStripFloats)) cut_width = width;

  const StepList list(loop, table, *this);
  const std::vector<std::int64_t> widths = allocate_registers(steps);
  size_blocks(*this, widths, transposes);
  place_registers(*this, widths);
  find_homes(*this, loop);
  for (const LoopStep& step : steps) {
    if (step.is_invariant) continue;
    cycles_per_row += cycles_per_element(step) * static_cast<double>(step.width);
  }
}

}  // namespace foothill::fusion
