#include "triton/ops/operations.h"

#include <charconv>
#include <string>

#include "triton/ops/floats.h"

namespace foothill::triton {

Family::mapped_type plainly(void (*step)(Frame&), Effect effect) {
  return [=](const Operation&) { return Meaning{step, effect}; };
}

Meaning meaning_of(const Operation& op) {
  static const Family kAll = [] {
    Family all;
    for (const auto family :
         {integer_operations, float_operations, cast_operations, layout_operations,
          indexing_operations, access_operations, atomic_operations, window_operations,
          dot_operations, program_operations}) {
      all.merge(family());
    }
    return all;
  }();
  const auto found = kAll.find(op.name);
  if (found == kAll.end()) throw Unsupported("the operation " + op.name + " is not implemented");
  return found->second(op);
}

std::int64_t constant_of(const Operation& op) {
  const Element element = op.result_types.at(0).element;
  std::string_view text = op.raw("value");
  if (text.starts_with("dense<")) text.remove_prefix(6);
  if (text.starts_with("true") || text.starts_with("false")) return text.starts_with("true");

  const auto parsed = [&]<class T>(T value, auto... base) {
    if (std::from_chars(text.begin(), text.end(), value, base...).ec == std::errc()) return value;
    throw Unsupported("the constant " + std::string(op.raw("value")) + " is not implemented");
  };
  if (text.starts_with("0x")) {  // The bits of a float.
    text.remove_prefix(2);
    return static_cast<std::int64_t>(parsed(std::uint64_t{}, 16));
  }
  return is_float(element) ? float_bits(parsed(0.0), element) : parsed(std::int64_t{});
}

}  // namespace foothill::triton
