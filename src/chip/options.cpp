#include "chip/options.h"

#include <array>
#include <atomic>

#include "chip/chip.h"

namespace foothill {
namespace {

enum class Mode : std::uint8_t { kUnread, kOwn, kCompatible };

std::atomic<Mode> current_mode = Mode::kOwn;
std::atomic<bool> float16_products = false;

Mode first_mode_of(Switchable op) {
  static std::array<std::atomic<Mode>, 2> modes{};
  std::atomic<Mode>& mode = modes.at(static_cast<std::size_t>(op));
  if (mode == Mode::kUnread) mode = current_mode.load();
  return mode;
}

}  // namespace

void use_compatible_impl(bool on) { current_mode = on ? Mode::kCompatible : Mode::kOwn; }

bool follows_pytorch() {
  return current_chip().generation == Generation::k950 || current_mode == Mode::kCompatible;
}

bool was_switched_too_late(Switchable op) {
  return current_chip().generation != Generation::k950 && first_mode_of(op) != current_mode;
}

void use_float16_products(bool on) { float16_products = on; }

bool has_float16_products() { return float16_products.load(std::memory_order_relaxed); }

}  // namespace foothill
