#include "aicore/text.h"

#include "foothill/error.h"

namespace foothill::aicore {

std::string join(Text text) {
  std::string joined;
  for (const Part& part : text) {
    if (part.is_number) joined += std::to_string(part.number);
    joined += part.word;
  }
  return joined;
}

void refuse(std::string_view function, Text text) {
  throw Error(join({function, ": ", join(text)}));
}

void require_range(std::string_view function, std::string_view argument, std::int64_t value,
                   std::int64_t lowest, std::int64_t highest) {
  if (value >= lowest && value <= highest) return;
  refuse(function, {argument, " must be from ", lowest, " to ", highest, ", but got ", value});
}

std::size_t index_of(std::string_view what, std::string_view word,
                     std::span<const std::string_view> words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] == word) return i;
  }
  std::string listed;
  for (const std::string_view known : words) listed += join({listed.empty() ? "" : ", ", known});
  throw Error(join({what, " must be one of ", listed, ", but got ", word}));
}

}  // namespace foothill::aicore
