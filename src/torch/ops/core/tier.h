#pragma once

#include <string_view>
#include <vector>

#include "foothill/isa.h"

namespace foothill::npu {

/// The tier that operators run on: the default one, unless use_tier() chose another.
Isa current_isa();

std::vector<std::string_view> available_tiers();

/// Overrides FOOTHILL_ISA, so that one process can test every tier.
void use_tier(std::string_view tier);

}  // namespace foothill::npu
