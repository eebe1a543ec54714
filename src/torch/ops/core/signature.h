// Finds an operator's arguments by name, about as fast as by position.

#pragma once

#include <ATen/core/function_schema.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace foothill::npu {

/// An argument's name. The compiler hashes a literal.
struct Name {
  constexpr Name(const char* name) : text(name) {
    for (; *name != '\0'; ++name) hash = (hash ^ static_cast<std::uint8_t>(*name)) * 0x100000001B3;
  }

  const char* text;
  std::uint64_t hash = 0xCBF29CE484222325;  ///< FNV-1a.
};

class Signature {
 public:
  /// `op` is what messages call the operator.
  Signature(c10::FunctionSchema schema, std::string op);

  const c10::FunctionSchema& schema() const { return schema_; }
  const char* op() const { return op_.c_str(); }

  /// -1 if there is no such argument.
  int find(Name name) const {
    std::size_t slot = name.hash % kSlots;
    while (slots_[slot] >= 0 && hashes_[slots_[slot]] != name.hash) slot = (slot + 1) % kSlots;
    return slots_[slot];
  }
  /// The positions of the arguments in a list such as "a, b", which must all exist.
  std::vector<int> positions(std::string_view names) const;

  /// A bit for each argument that some call has read. A test wants the others accounted for.
  mutable std::atomic<std::uint64_t> read = 0;

 private:
  static constexpr std::size_t kSlots = 128;

  c10::FunctionSchema schema_;
  std::string op_;
  std::vector<std::uint64_t> hashes_;
  std::array<std::int8_t, kSlots> slots_;
};

/// The words of a list such as "a, b".
std::vector<std::string> split_names(std::string_view names);

/// An operator's name without its namespace.
inline std::string bare_name(const c10::FunctionSchema& schema) {
  return schema.name().substr(schema.name().rfind(':') + 1);
}

}  // namespace foothill::npu
