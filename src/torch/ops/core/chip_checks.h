// Operators and arguments that only some chips have.

#pragma once

#include <string_view>

#include "chip/chip.h"
#include "torch/ops/core/checks.h"

namespace foothill::npu {

inline bool is_chip(Generation generation) { return current_chip().generation == generation; }

/// Throws, naming the setting, if the chip is an Ascend 910B.
void require_a3(const Checks& check, std::string_view what = "this operator");

/// Throws, naming the setting, unless the chip is an Ascend 950.
void require_950(const Checks& check, std::string_view what = "this operator");

}  // namespace foothill::npu
