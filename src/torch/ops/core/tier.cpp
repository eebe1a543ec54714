#include "torch/ops/core/tier.h"

#include <atomic>

#include "support/check.h"

namespace foothill::npu {
namespace tier {
namespace {

constexpr int kNotChosen = -1;
std::atomic<int> chosen = kNotChosen;

}  // namespace
}  // namespace tier

Isa current_isa() {
  const int isa = tier::chosen.load(std::memory_order_relaxed);
  return isa == tier::kNotChosen ? default_isa() : static_cast<Isa>(isa);
}

std::vector<std::string_view> available_tiers() {
  std::vector<std::string_view> names;
  for (const Isa isa : available_isas()) names.push_back(name(isa));
  return names;
}

void use_tier(std::string_view tier) {
  for (const Isa isa : available_isas()) {
    if (name(isa) != tier) continue;
    tier::chosen = static_cast<int>(isa);
    return;
  }
  fail("use_tier: tier must be one that this machine can run, but got '", tier, "'");
}

}  // namespace foothill::npu
