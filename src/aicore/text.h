// Messages. The machine has many, and a variadic template for each would be slow to compile.

#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace foothill::aicore {

/// A word or a number in a message. It lives no longer than the expression that makes it.
struct Part {
  Part(const char* word) : word(word) {}
  Part(std::string_view word) : word(word) {}
  Part(const std::string& word) : word(word) {}
  Part(std::int64_t number) : number(number), is_number(true) {}

  std::string_view word;
  std::int64_t number = 0;
  bool is_number = false;
};
using Text = std::initializer_list<Part>;

std::string join(Text text);

/// Throws an Error that begins with the name of the function.
[[noreturn]] void refuse(std::string_view function, Text text);

void require_range(std::string_view function, std::string_view argument, std::int64_t value,
                   std::int64_t lowest, std::int64_t highest);

/// The position of `word` in `words`. Throws an Error that lists them if it is not there.
std::size_t index_of(std::string_view what, std::string_view word,
                     std::span<const std::string_view> words);

}  // namespace foothill::aicore
