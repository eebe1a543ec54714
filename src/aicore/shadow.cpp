#include "aicore/shadow.h"

namespace foothill::aicore {

Shadow::Stretches::iterator Shadow::split(std::int64_t at) {
  const auto next = stretches_.upper_bound(at);
  const auto holder = std::prev(next);
  return holder->first == at ? holder : stretches_.emplace_hint(next, at, holder->second);
}

void Shadow::visit(std::int64_t begin, std::int64_t end, const Visitor& visitor) {
  if (begin >= end) return;
  const auto last = split(end);
  for (auto stretch = split(begin); stretch != last;) {
    const auto next = std::next(stretch);
    visitor(stretch->first, next->first, stretch->second);
    if (stretch != stretches_.begin() && std::prev(stretch)->second == stretch->second) {
      stretches_.erase(stretch);
    }
    stretch = next;
  }
}

}  // namespace foothill::aicore
