#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace foothill {

/// An environment variable without its surrounding spaces; nothing if it is unset or blank.
std::optional<std::string> read_setting(const char* variable);

/// The index in `choices` of an environment variable's value, in any letter case; nothing if it is
/// unset or blank. Any other value throws an Error that lists the choices.
std::optional<std::size_t> read_choice(const char* variable,
                                       std::span<const std::string_view> choices);

}  // namespace foothill
