#include "support/hazards.h"

#include <array>
#include <atomic>

#include "support/check.h"
#include "support/settings.h"

namespace foothill {
namespace {

constexpr std::array<std::string_view, 3> kLevels{"off", "warn", "strict"};
constexpr int kNotChosen = -1;
std::atomic<int> chosen = kNotChosen;

}  // namespace

std::string_view name(Checks checks) { return kLevels.at(static_cast<std::size_t>(checks)); }

Checks current_checks() {
  if (const int level = chosen; level != kNotChosen) return static_cast<Checks>(level);
  static const auto set = read_choice("FOOTHILL_CHECKS", kLevels);
  return set ? static_cast<Checks>(*set) : Checks::kWarn;
}

void use_checks(std::string_view level) {
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    if (kLevels[i] != level) continue;
    chosen = static_cast<int>(i);
    return;
  }
  fail("use_checks: level must be off, warn or strict, but got '", level, "'");
}

}  // namespace foothill
