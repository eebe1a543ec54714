#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace foothill {

/// An instruction-set tier. Every kernel is compiled once for each tier of the architecture.
enum class Isa : std::uint8_t { kPortable, kNeon, kAvx2, kAvx512, kAmx };

/// The tier's name as FOOTHILL_ISA spells it.
std::string_view name(Isa isa);

/// The tiers that this process can run, best first.
std::vector<Isa> available_isas();

/// The tier that FOOTHILL_ISA names, or else the best available. Decided at the first call.
Isa default_isa();

}  // namespace foothill
