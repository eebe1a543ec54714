#include "torch/ops/core/chip_checks.h"

namespace foothill::npu {

void require_a3(const Checks& check, std::string_view what) {
  const Chip& chip = current_chip();
  TORCH_CHECK(chip.generation != Generation::kA2, check.op(), ": ", what,
              " needs an Ascend 910_93 or 950, but the chip is ", chip.name,
              ". Set FOOTHILL_CHIP=Ascend910_9391 to select one");
}

void require_950(const Checks& check, std::string_view what) {
  const Chip& chip = current_chip();
  TORCH_CHECK(chip.generation == Generation::k950, check.op(), ": ", what,
              " needs an Ascend 950, but the chip is ", chip.name,
              ". Set FOOTHILL_CHIP=Ascend950PR to select one");
}

}  // namespace foothill::npu
