#pragma once

#include <sstream>

#include "foothill/error.h"

namespace foothill {

/// Throws an Error whose message is `parts`, streamed one after another.
template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace foothill
