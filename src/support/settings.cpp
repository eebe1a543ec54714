#include "support/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "support/check.h"

namespace foothill {

std::optional<std::string> read_setting(const char* variable) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const char* raw = std::getenv(variable);
  const std::string_view text = raw != nullptr ? raw : "";
  const auto first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return std::nullopt;
  return std::string(text.substr(first, text.find_last_not_of(kSpaces) - first + 1));
}

std::optional<std::size_t> read_choice(const char* variable,
                                       std::span<const std::string_view> choices) {
  const auto value = read_setting(variable);
  if (!value) return std::nullopt;
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::string listed;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (std::ranges::equal(*value, choices[i], {}, lower, lower)) return i;
    listed.append(i == 0 ? "" : ", ").append(choices[i]);
  }
  fail(variable, " must be one of ", listed, ", but got '", *value, "'");
}

}  // namespace foothill
