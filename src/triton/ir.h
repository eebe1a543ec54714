// Triton's IR, as its front end writes it in MLIR's generic form, before any pass.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "triton/types.h"

namespace foothill::triton {

/// A line of Python.
struct Site {
  std::string file;
  int line = 0;

  bool operator==(const Site&) const = default;
  /// Such as "kernels.py:12".
  std::string described() const;
};

struct Operation;

struct BasicBlock {
  std::string label;
  std::vector<std::string> arguments;
  std::vector<Type> argument_types;
  std::vector<Operation> operations;
};

using Region = std::vector<BasicBlock>;

struct Operation {
  /// Such as "arith.addf". A call of an external function is named "extern." and its symbol,
  /// and an access through a block pointer "window.load" or "window.store".
  std::string name;
  std::vector<std::string> operands = {};
  std::vector<Type> operand_types = {};
  std::vector<std::string> results = {};
  std::vector<Type> result_types = {};
  std::vector<std::string> successors = {};
  std::map<std::string, std::string, std::less<>> attributes = {};  ///< As they are written.
  std::vector<Region> regions = {};
  Site site = {};

  // Each of these reads an attribute. All but the first throw if it is absent.
  bool has(std::string_view key) const { return attributes.contains(key); }
  std::string_view raw(std::string_view key) const;
  /// Of an integer, an enumeration or a boolean.
  std::int64_t integer(std::string_view key) const;
  std::vector<std::int64_t> integers(std::string_view key) const;
  /// Of a string or a symbol.
  std::string text(std::string_view key) const;
};

/// The functions of a module, the kernel first.
std::vector<Operation> parse_module(std::string_view text);

}  // namespace foothill::triton
