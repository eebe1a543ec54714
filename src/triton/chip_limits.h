// What a chip's compiler would refuse, as far as it can be told from the kernel alone.

#pragma once

#include <vector>

#include "chip/chip.h"
#include "triton/bytecode.h"
#include "triton/findings.h"

namespace foothill::triton {

std::vector<Finding> check_limits(const Bytecode& code, const Chip& chip);

}  // namespace foothill::triton
