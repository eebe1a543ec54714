#include "triton/chip_limits.h"

#include <algorithm>
#include <optional>

#include "support/integers.h"

namespace foothill::triton {
namespace {

/// The bytes that each register is sure to take in the unified buffer. Only loaded data and what
/// is computed from it count: a compiler turns indices and masks into the parameters of copies,
/// need not expand a broadcast, and keeps a product's operands and sums in the cube's memories.
std::vector<std::int64_t> buffer_bytes(const Bytecode& code) {
  std::vector<bool> is_on_cube(code.types.size());
  for (const Instruction& instruction : code.body.instructions) {
    if (instruction.name != "tt.dot") continue;
    for (const Register held : instruction.operands) is_on_cube[held] = true;
    is_on_cube[instruction.results[0]] = true;
  }
  std::vector<std::int64_t> bytes(code.types.size());
  for (const Instruction& instruction : code.body.instructions) {
    std::int64_t largest = 0;
    for (const Register held : instruction.operands) largest = larger(largest, bytes[held]);
    for (std::size_t i = 0; i < instruction.results.size(); ++i) {
      const Register result = instruction.results[i];
      const Type& type = code.types[result];
      if (is_on_cube[result] || type.shape.rank == 0 || type.element == Element::kPointer) continue;
      if (instruction.name == "move") {
        bytes[result] = larger(bytes[result], bytes[instruction.operands[i]]);
      } else if (instruction.name == "tt.broadcast") {
        bytes[result] = largest;
      } else if (largest > 0 || instruction.effect == Effect::kReads) {
        bytes[result] = type.element == Element::kBool ? 0 : type.bytes();
      }
    }
  }
  return bytes;
}

std::optional<Finding> find_overflow(const Bytecode& code, const Chip& chip) {
  const std::vector<std::int64_t> bytes = buffer_bytes(code);
  std::int64_t peak = 0;
  const Site* site = nullptr;
  for (const Instruction& instruction : code.body.instructions) {
    std::int64_t total = 0;
    for (const Register held : instruction.live) total += bytes[held];
    if (total <= peak || instruction.site.line == 0) continue;
    peak = total;
    site = &instruction.site;
  }
  if (peak <= chip.core.unified) return std::nullopt;
  return make_finding(Fault::kOverflow, code.name, "", *site,
                      "by an estimate, it requires at least " + std::to_string(8 * peak) +
                          " bits while " + std::to_string(8 * chip.core.unified) +
                          " bits available on " + std::string(chip.name));
}

/// The front end makes float64 scalars of large literals, which the compiler folds away.
const char* lacked_dtype(const Type& type, bool is_memory, const Chip& chip) {
  if (type.element == Element::kFloat64 && is_memory) return "float64";
  const bool is_float8 = type.element == Element::kE4M3 || type.element == Element::kE5M2;
  return is_float8 && !chip.has_small_floats() ? "float8" : nullptr;
}

std::optional<Finding> find_lacked_dtype(const Bytecode& code, const Chip& chip) {
  for (const Instruction& instruction : code.body.instructions) {
    if (instruction.site.line == 0) continue;
    for (const std::vector<Register>* registers : {&instruction.operands, &instruction.results}) {
      for (const Register held : *registers) {
        const bool is_memory = instruction.effect != Effect::kNone;
        if (const char* dtype = lacked_dtype(code.types[held], is_memory, chip)) {
          return make_finding(Fault::kDtype, code.name, "", instruction.site,
                              std::string(chip.name) + " has no " + dtype);
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Finding> check_limits(const Bytecode& code, const Chip& chip) {
  std::vector<Finding> findings;
  for (const auto find : {find_lacked_dtype, find_overflow}) {
    if (std::optional<Finding> finding = find(code, chip)) findings.push_back(std::move(*finding));
  }
  return findings;
}

}  // namespace foothill::triton
