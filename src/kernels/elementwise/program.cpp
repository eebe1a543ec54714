#include "kernels/elementwise/program.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/elementwise/strip_steps.h"
#include "kernels/reduction/fold_steps.h"
#include "kernels/views.h"
#include "support/check.h"

namespace foothill::fusion {
namespace {

struct Mnemonic {
  constexpr Mnemonic(std::string_view name, Opcode code, std::size_t arity)
      : name(name), code(code), arity(arity) {}
  constexpr Mnemonic(std::string_view name, UnaryOp op)
      : name(name), code(Opcode::kUnary), arity(1), variant(static_cast<int>(op)) {}
  constexpr Mnemonic(std::string_view name, BinaryOp op)
      : name(name), code(Opcode::kBinary), arity(2), variant(static_cast<int>(op)) {}
  constexpr Mnemonic(std::string_view name, Opcode code, Fold op)
      : name(name), code(code), arity(1), variant(static_cast<int>(op)) {}

  std::string_view name;
  Opcode code;
  std::size_t arity;
  int variant = 0;
};

constexpr Mnemonic kMnemonics[] = {
    {"input", Opcode::kInput, 0},
    {"number", Opcode::kNumber, 0},
    {"neg", UnaryOp::kNegate},
    {"abs", UnaryOp::kAbs},
    {"sign", UnaryOp::kSign},
    {"relu", UnaryOp::kRelu},
    {"floor", UnaryOp::kFloor},
    {"ceil", UnaryOp::kCeil},
    {"trunc", UnaryOp::kTrunc},
    {"round", UnaryOp::kRound},
    {"sqrt", UnaryOp::kSqrt},
    {"rsqrt", UnaryOp::kRsqrt},
    {"exp", UnaryOp::kExp},
    {"expm1", UnaryOp::kExpm1},
    {"log", UnaryOp::kLog},
    {"log1p", UnaryOp::kLog1p},
    {"sin", UnaryOp::kSin},
    {"cos", UnaryOp::kCos},
    {"tanh", UnaryOp::kTanh},
    {"erf", UnaryOp::kErf},
    {"sigmoid", UnaryOp::kSigmoid},
    {"silu", UnaryOp::kSilu},
    {"to_float16", UnaryOp::kToFloat16},
    {"to_bfloat16", UnaryOp::kToBFloat16},
    {"add", BinaryOp::kAdd},
    {"sub", BinaryOp::kSubtract},
    {"mul", BinaryOp::kMultiply},
    {"div", BinaryOp::kDivide},
    {"maximum", BinaryOp::kMaximum},
    {"minimum", BinaryOp::kMinimum},
    {"eq", BinaryOp::kEqual},
    {"ne", BinaryOp::kNotEqual},
    {"lt", BinaryOp::kLess},
    {"le", BinaryOp::kLessEqual},
    {"where", Opcode::kSelect, 3},
    {"multiply_add", Opcode::kMultiplyAdd, 3},
    {"gelu_tanh", Opcode::kGelu, 1},
    {"gelu_tanh_backward", Opcode::kGeluBackward, 2},
    {"sum", Opcode::kReduce, Fold::kSum},
    {"amax", Opcode::kReduce, Fold::kMaximum},
    {"amin", Opcode::kReduce, Fold::kMinimum},
    {"sum_of_squares", Opcode::kReduce, Fold::kSumOfSquares},
    {"mean", Opcode::kMean, Fold::kSum},
    {"mean_of_squares", Opcode::kMean, Fold::kSumOfSquares},
    {"cat", Opcode::kConcat, 2},
    {"slice", Opcode::kSlice, 3},
    {"expand", Opcode::kExpand, 2},
};

/// Far beyond any memory, and far from overflowing.
constexpr double kMaxWidth = 0x1p40;

std::int64_t broadcast_width(std::int64_t a, std::int64_t b) {
  require(a == b || a == 1 || b == 1, "fused loop: widths must be equal or 1, but got ", a, " and ",
          b);
  return a == 1 ? b : a;
}

std::int64_t slice_bound(double index, std::int64_t width) {
  require(!std::isnan(index), "fused loop: the bounds of a slice must be integers, but got NaN");
  const auto end = static_cast<double>(width);
  return static_cast<std::int64_t>(std::clamp(index < 0 ? index + end : index, 0.0, end));
}

}  // namespace

Instruction::Instruction(std::string_view name, std::vector<int> operands, DType precision)
    : operands(std::move(operands)), precision(precision) {
  const auto* found = std::ranges::find(kMnemonics, name, &Mnemonic::name);
  require(found != std::end(kMnemonics), "fused loop: there is no instruction ", name);
  require(this->operands.size() == found->arity, "fused loop: ", name, " takes ", found->arity,
          " operands, but got ", this->operands.size());
  require(is_float(precision), "fused loop: the precision of ", name, " must be a float type");
  code = found->code;
  variant = found->variant;
}

std::span<const int> Instruction::matrices() const {
  return std::span(operands).first(code >= Opcode::kSlice ? 1 : operands.size());
}

Program::Program(std::vector<Instruction> instructions, std::vector<Result> results)
    : instructions_(std::move(instructions)), results_(std::move(results)) {
  const auto require_defined = [](int value, std::int64_t count) {
    require(value >= 0 && value < count, "fused loop: value ", value, " is used, but only ", count,
            " are defined by then");
  };
  for (std::int64_t i = 0; i < std::ssize(instructions_); ++i) {
    Instruction& instruction = instructions_[i];
    if (instruction.code == Opcode::kInput) instruction.variant = inputs_++;
    if (instruction.code == Opcode::kNumber) instruction.variant = numbers_++;
    for (const int value : instruction.operands) require_defined(value, i);
    for (const int value : std::span(instruction.operands).subspan(instruction.matrices().size())) {
      require(instructions_[value].code == Opcode::kNumber, "fused loop: instruction ", i,
              " needs a number, but value ", value, " is none");
    }
  }
  for (const Result& result : results_) require_defined(result.value, std::ssize(instructions_));
}

std::vector<Columns> Program::columns(std::span<const std::int64_t> input_widths,
                                      std::span<const double> numbers) const {
  require(std::ssize(input_widths) == inputs_ && std::ssize(numbers) == numbers_,
          "fused loop: expected ", inputs_, " inputs and ", numbers_, " numbers, but got ",
          input_widths.size(), " and ", numbers.size());
  std::vector<Columns> all;
  all.reserve(instructions_.size());
  for (const Instruction& instruction : instructions_) {
    const auto width = [&](int i) { return all[instruction.operands[i]].width; };
    const auto number = [&](int i) {
      return numbers[instructions_[instruction.operands[i]].variant];
    };
    Columns made;
    if (instruction.code == Opcode::kInput) {
      made.width = input_widths[instruction.variant];
    } else if (instruction.code == Opcode::kConcat) {
      made.width = width(0) + width(1);
    } else if (instruction.code == Opcode::kSlice) {
      made.first = slice_bound(number(1), width(0));
      made.width = std::max(slice_bound(number(2), width(0)), made.first) - made.first;
    } else if (instruction.code == Opcode::kExpand) {
      require(number(1) >= 0 && number(1) <= kMaxWidth, "fused loop: cannot expand to ", number(1));
      made.width = broadcast_width(width(0), static_cast<std::int64_t>(number(1)));
    } else if (!instruction.needs_whole_rows()) {
      for (const int value : instruction.operands) {
        made.width = broadcast_width(made.width, all[value].width);
      }
    }
    require(made.width >= 0 && made.width <= kMaxWidth, "fused loop: a value cannot have ",
            made.width, " columns");
    all.push_back(made);
  }
  return all;
}

}  // namespace foothill::fusion
