#include "kernels/elementwise/evaluate.h"

#include <algorithm>

#include "kernels/elementwise/schedule.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill::fusion {
namespace {

/// Taking a task waits for the stores of the last one.
constexpr std::int64_t kMinBlocksPerTask = 8;

bool sums_columns(const Result& result) {
  return result.sink == Sink::kColumnSums || result.sink == Sink::kColumnMeans;
}

/// A result that is summed over the rows. Each task has sums of its own, and the tasks depend on
/// the shape alone, so the result does not depend on the threads.
struct PartialSums {
  std::int64_t count = 0;
  std::vector<double> by_task;
};

/// Rows that follow one another are one long row.
MutableMatrix flattened(const MutableMatrix& run) {
  if (run.columns == 1) return {run.data, run.dtype, 1, run.rows, 0, run.row_stride};
  if (run.row_stride != run.columns * run.column_stride) return run;
  return {run.data, run.dtype, 1, run.rows * run.columns, 0, run.column_stride};
}

Tile tile_of(const void* data, std::int64_t row_stride, std::int64_t column_stride = 1) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), row_stride, column_stride};
}

/// One thread's registers, and the block that they hold.
class BlockRunner {
 public:
  BlockRunner(const Loop& loop, const Schedule& schedule, const KernelTable& table,
              std::vector<PartialSums>& sums)
      : loop_(loop),
        schedule_(schedule),
        table_(table),
        sums_(sums),
        registers_((schedule.register_floats + schedule.strip_floats) *
                   std::int64_t{sizeof(float)}),
        strips_(schedule.steps.size()),
        rows_(schedule.block_rows) {
    run_steps(/*invariant=*/true);
  }

  void run(std::int64_t task, std::int64_t row, std::int64_t column) {
    task_ = task;
    row_ = row;
    column_ = column;
    rows_ = smaller(schedule_.block_rows, schedule_.rows - row);
    run_steps(/*invariant=*/false);
  }

 private:
  void run_steps(bool invariant) {
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      const LoopStep& step = schedule_.steps[i];
      if (step.is_invariant != invariant) continue;
      if (step.result >= 0) {
        write(step);
        continue;
      }
      strips_[i] = step.home < 0
                       ? registers_.data<float>() + step.offset
                       : static_cast<float*>(run_at(schedule_.walks[step.home], 0, 1).data);
      compute(step, strips_[i]);
    }
  }

  std::int64_t columns_of(const LoopStep& step) const {
    if (step.width != schedule_.cut_width) return step.width;
    return smaller(schedule_.block_columns, step.width - column_);
  }

  /// The block's rows from `done` on, as far as they are evenly spaced.
  MutableMatrix run_at(const RowWalk& walk, std::int64_t done, std::int64_t columns) const {
    const auto& [data, dtype, strides, column_stride] = walk.memory;
    std::int64_t rest = row_ + done;
    std::int64_t offset = column_ * column_stride;
    std::int64_t rows = rows_ - done;
    for (int axis = 0; axis + 1 < walk.axes; ++axis) {
      const std::int64_t index = rest % walk.sizes[axis];
      if (axis == 0) rows = smaller(rows, walk.sizes[0] - index);
      offset += index * strides[axis];
      rest /= walk.sizes[axis];
    }
    offset += rest * strides[walk.axes - 1];
    return {static_cast<std::byte*>(data) + bytes(dtype, offset),
            dtype,
            rows,
            columns,
            strides[0],
            column_stride};
  }

  template <class Move>
  void for_each_run(const RowWalk& walk, std::int64_t columns, const Move& move) const {
    for (std::int64_t done = 0; done < rows_;) {
      const MutableMatrix run = run_at(walk, done, columns);
      move(run, done * columns);
      done += run.rows;
    }
  }

  void compute(const LoopStep& step, float* out) const {
    const auto in = [&](int i) { return strips_[step.in[i]]; };
    const auto width_of = [&](int i) { return schedule_.steps[step.in[i]].width; };
    const std::int64_t columns = columns_of(step);
    const std::int64_t count = rows_ * columns;
    constexpr DType kFloat32 = DType::kFloat32;
    switch (step.code) {
      case Opcode::kInput:
        if (step.home >= 0) return;
        return for_each_run(schedule_.walks[step.variant], columns,
                            [&](const auto& run, auto at) { load(flattened(run), out + at); });
      case Opcode::kNumber:
        return table_.strip.fill(static_cast<float>(loop_.numbers[step.variant]), out, count);
      case Opcode::kUnary:
        return step.unary(in(0), out, count);
      case Opcode::kBinary:
        return combine(step, columns, out);
      case Opcode::kSelect:
        return table_.strip.select(in(0), in(1), in(2), out, count);
      case Opcode::kMultiplyAdd:
        return table_.strip.multiply_add(in(0), in(1), in(2), out, count);
      case Opcode::kGelu:
        return table_.element.activate(ActivationKind::kGeluTanh, kFloat32, in(0), out, count);
      case Opcode::kGeluBackward:
        return table_.element.differentiate(ActivationKind::kGeluTanh, kFloat32, in(0), in(1), out,
                                            count);
      case Opcode::kReduce:
      case Opcode::kMean:
        return reduce(step, width_of(0), out);
      case Opcode::kConcat:
        move(width_of(0), tile_of(in(0), width_of(0)), tile_of(out, columns));
        return move(width_of(1), tile_of(in(1), width_of(1)), tile_of(out + width_of(0), columns));
      case Opcode::kSlice:
        return move(columns, tile_of(in(0) + step.first, width_of(0)), tile_of(out, columns));
      case Opcode::kExpand:
        return move(columns, tile_of(in(0), 1, 0), tile_of(out, columns));
    }
  }

  void move(std::int64_t columns, Tile from, Tile to) const {
    table_.tile.move({rows_, columns}, sizeof(float), from, to);
  }

  void load(const MutableMatrix& run, float* strip) const {
    const TileSize size{run.rows, run.columns};
    const Tile out = tile_of(strip, run.columns);
    Tile in = tile_of(run.data, run.row_stride, run.column_stride);
    if (run.dtype == DType::kFloat32) return table_.tile.move(size, sizeof(float), in, out);
    if (run.column_stride != 1) {
      const Tile gathered =
          tile_of(registers_.data<float>() + schedule_.register_floats, run.columns);
      table_.tile.move(size, bits(run.dtype) / 8, in, gathered);
      in = gathered;
    }
    if (run.rows == 1 && run.dtype != DType::kInt8) {
      return table_.convert(in.data, run.dtype, strip, DType::kFloat32, run.columns);
    }
    table_.tile.cast(size, run.dtype, in, DType::kFloat32, out);
  }

  void store(const float* strip, bool is_bfloat16, MutableMatrix run) const {
    if (const MutableMatrix flat = flattened(run); flat.column_stride == 1) run = flat;
    if (run.dtype == DType::kBFloat16) return table_.sink.store_bfloat16(strip, is_bfloat16, run);
    table_.tile.cast({run.rows, run.columns}, DType::kFloat32, tile_of(strip, run.columns),
                     run.dtype, tile_of(run.data, run.row_stride));
  }

  void combine(const LoopStep& step, std::int64_t columns, float* out) const {
    const float* a = strips_[step.in[0]];
    const float* b = strips_[step.in[1]];
    const bool left_is_narrow = step.broadcast == Broadcast::kLeft;
    if (step.broadcast == Broadcast::kNeither ||
        schedule_.steps[step.in[left_is_narrow ? 0 : 1]].is_invariant) {
      return step.binary(a, b, out, rows_ * columns);
    }
    for (std::int64_t row = 0; row < rows_; ++row) {
      const std::int64_t at = row * columns;
      step.binary(a + (left_is_narrow ? row : at), b + (left_is_narrow ? at : row), out + at,
                  columns);
    }
  }

  void reduce(const LoopStep& step, std::int64_t width, float* out) const {
    const double divisor = step.code == Opcode::kMean ? static_cast<double>(width) : 1;
    for (std::int64_t row = 0; row < rows_; ++row) {
      const double folded = table_.fold.row(static_cast<Fold>(step.variant), DType::kFloat32,
                                            strips_[step.in[0]] + row * width, width, 0);
      out[row] = static_cast<float>(folded / divisor);
    }
  }

  void write(const LoopStep& step) {
    // A value of one column is the same in all the blocks of a row.
    if (step.home >= 0 || (column_ > 0 && step.width == 1)) return;
    const Result& result = loop_.program.results()[step.result];
    const float* strip = strips_[step.in[0]];
    const std::int64_t columns = columns_of(step);
    if (result.sink == Sink::kElements) {
      const bool is_bfloat16 = schedule_.steps[step.in[0]].is_bfloat16;
      return for_each_run(schedule_.walks[loop_.inputs.size() + step.result], columns,
                          [&](const auto& run, auto at) { store(strip + at, is_bfloat16, run); });
    }
    PartialSums& partial = sums_[step.result];
    double* sums = partial.by_task.data() + task_ * partial.count;
    if (sums_columns(result)) return table_.sink.add_rows(strip, rows_, columns, sums + column_);
    *sums += table_.fold.row(Fold::kSum, DType::kFloat32, strip, rows_ * columns, 0);
  }

  const Loop& loop_;
  const Schedule& schedule_;
  const KernelTable& table_;
  std::vector<PartialSums>& sums_;
  Scratch registers_;
  std::vector<float*> strips_;
  std::int64_t rows_;
  std::int64_t task_ = 0;
  std::int64_t row_ = 0;
  std::int64_t column_ = 0;
};

void finish_sums(const PartialSums& partial, double divisor, const StridedRows& out,
                 const KernelTable& table) {
  std::vector<double> totals(partial.count);
  for (std::int64_t first = 0; first < std::ssize(partial.by_task); first += partial.count) {
    for (std::int64_t i = 0; i < partial.count; ++i) totals[i] += partial.by_task[first + i];
  }
  std::vector<float> rounded(partial.count);
  std::ranges::transform(totals, rounded.begin(),
                         [=](double total) { return static_cast<float>(total / divisor); });
  table.convert(rounded.data(), DType::kFloat32, out.data, out.dtype, partial.count);
}

}  // namespace

void evaluate(Loop loop, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const Schedule schedule(loop, table.strip);
  const std::vector<Result>& results = loop.program.results();
  const std::int64_t across =
      schedule.cut_width < 0 ? 1 : ceil_div(schedule.cut_width, schedule.block_columns);
  const std::int64_t blocks = ceil_div(schedule.rows, schedule.block_rows) * across;
  // A row of sums for each task must stay a small part of the work.
  const bool has_column_sums = std::ranges::any_of(results, sums_columns);
  const std::int64_t tasks =
      smaller(ceil_div(blocks, kMinBlocksPerTask),
              has_column_sums ? std::clamp<std::int64_t>(schedule.rows / 32, 1, 64) : 256);

  std::vector<PartialSums> sums(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].sink == Sink::kElements) continue;
    sums[i].count = sums_columns(results[i]) ? loop.columns[results[i].value].width : 1;
    sums[i].by_task.resize(tasks * sums[i].count);
  }
  const auto rows = static_cast<double>(schedule.rows);
  const int threads = useful_threads(context, rows * schedule.cycles_per_row);
  run_workers(context, threads, tasks, [&](const auto& next) {
    BlockRunner runner(loop, schedule, table, sums);
    while (const auto task = next()) {
      const std::int64_t end = blocks * (*task + 1) / tasks;
      for (std::int64_t block = blocks * *task / tasks; block < end; ++block) {
        runner.run(*task, block / across * schedule.block_rows,
                   block % across * schedule.block_columns);
      }
    }
  });
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto [value, sink] = results[i];
    if (sink == Sink::kElements) continue;
    const double elements = rows * static_cast<double>(loop.columns[value].width);
    const double divisor = sink == Sink::kMean ? elements : sink == Sink::kColumnMeans ? rows : 1;
    finish_sums(sums[i], divisor, loop.outputs[i], table);
  }
}

}  // namespace foothill::fusion
