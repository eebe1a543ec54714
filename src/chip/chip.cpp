#include "chip/chip.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "support/check.h"
#include "support/settings.h"

namespace foothill {
namespace {

constexpr std::int64_t kKiB = 1024;
constexpr std::int64_t kMiB = 1024 * kKiB;
constexpr std::int64_t kGiB = 1024 * kMiB;

constexpr CoreMemories k910Core{192 * kKiB, 512 * kKiB, 64 * kKiB, 64 * kKiB, 128 * kKiB};
constexpr CoreMemories k950Core{256 * kKiB, 512 * kKiB, 64 * kKiB, 64 * kKiB, 256 * kKiB};

constexpr std::array kChips{
    Chip{"Ascend910B1", Generation::kA2, 220, 24, 48, 64 * kGiB, 192 * kMiB, k910Core},
    Chip{"Ascend910B2", Generation::kA2, 221, 24, 48, 64 * kGiB, 192 * kMiB, k910Core},
    Chip{"Ascend910B3", Generation::kA2, 223, 20, 40, 64 * kGiB, 192 * kMiB, k910Core},
    Chip{"Ascend910B4", Generation::kA2, 224, 20, 40, 32 * kGiB, 96 * kMiB, k910Core},
    Chip{"Ascend910_9391", Generation::kA3, 250, 24, 48, 64 * kGiB, 192 * kMiB, k910Core},
    Chip{"Ascend950PR", Generation::k950, 260, 28, 56, 128 * kGiB, 128 * kMiB, k950Core},
};
constexpr std::size_t kDefaultChip = 2;
static_assert(kChips[kDefaultChip].name == "Ascend910B3");

std::atomic<const Chip*> chosen_chip = nullptr;

}  // namespace

std::span<const Chip> chips() { return kChips; }

const Chip& current_chip() {
  if (const Chip* chosen = chosen_chip) return *chosen;
  static const std::size_t index = [] {
    std::array<std::string_view, kChips.size()> names;
    std::ranges::transform(kChips, names.begin(), &Chip::name);
    return read_choice("FOOTHILL_CHIP", names).value_or(kDefaultChip);
  }();
  return kChips[index];
}

void use_chip(std::string_view name) {
  const auto found = std::ranges::find(kChips, name, &Chip::name);
  require(found != kChips.end(), "use_chip: name must be a chip's, but got '", name, "'");
  chosen_chip = &*found;
}

}  // namespace foothill
