// A fused loop, as a program without branches. Each instruction defines one value: a float32 matrix
// that has the loop's rows, and a width of its own. A width of 1 broadcasts.

#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "foothill/matrix.h"

namespace foothill::fusion {

enum class Opcode : std::uint8_t {
  kInput,
  kNumber,
  kUnary,
  kBinary,
  kSelect,
  kMultiplyAdd,
  kGelu,
  kGeluBackward,
  kReduce,
  kMean,
  kConcat,
  kSlice,   ///< Of a value, between two numbers, which count as in Python.
  kExpand,  ///< A value to the width that a number gives.
};

struct Instruction {
  /// program.cpp lists the names. Inputs and numbers are counted in the order of their
  /// instructions.
  Instruction(std::string_view name, std::vector<int> operands, DType precision = DType::kFloat32);

  /// The operands that are matrices. Any others are numbers, which say where.
  std::span<const int> matrices() const;
  /// Whether a column of the result needs other columns of an operand.
  bool needs_whole_rows() const { return code >= Opcode::kReduce && code <= Opcode::kSlice; }

  Opcode code{};
  int variant = 0;  ///< A UnaryOp, a BinaryOp, a Fold, or the position of an input or a number.
  std::vector<int> operands;  ///< The positions of earlier instructions.
  DType precision;            ///< What arithmetic rounds to.
};

/// What becomes of a value. Sums over the rows are known only when the loop ends.
enum class Sink : std::uint8_t { kElements, kColumnSums, kColumnMeans, kSum, kMean };

struct Result {
  int value;
  Sink sink;
};

/// The columns of a value. `first` is where a slice starts in its operand.
struct Columns {
  std::int64_t width = 1;
  std::int64_t first = 0;
};

class Program {
 public:
  /// Throws unless every operand and result is a value of the right kind.
  Program(std::vector<Instruction> instructions, std::vector<Result> results);

  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<Result>& results() const { return results_; }

  /// Those of each value. Throws if the arguments do not fit the program.
  std::vector<Columns> columns(std::span<const std::int64_t> input_widths,
                               std::span<const double> numbers) const;

 private:
  std::vector<Instruction> instructions_;
  std::vector<Result> results_;
  int inputs_ = 0;
  int numbers_ = 0;
};

}  // namespace foothill::fusion
