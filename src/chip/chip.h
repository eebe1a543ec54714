#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace foothill {

/// A product generation. Upstream's documents state most limits per generation.
enum class Generation : std::uint8_t { kA2, kA3, k950 };

/// The memories of one AI core, in bytes.
struct CoreMemories {
  std::int64_t unified;
  std::int64_t l1;
  std::int64_t l0a;
  std::int64_t l0b;
  std::int64_t l0c;
};

/// What an Ascend chip is. docs/settings.md says what the figures rest on.
struct Chip {
  std::string_view name;
  Generation generation;
  int soc_version;  ///< What torch.npu.get_soc_version returns.
  int cube_cores;
  int vector_cores;
  std::int64_t memory_bytes;
  std::int64_t l2_bytes;
  CoreMemories core;

  /// Whether it computes in float8, hifloat8, float4 and the MX formats.
  constexpr bool has_small_floats() const { return generation == Generation::k950; }
};

/// Every chip that Foothill can be.
std::span<const Chip> chips();

/// The chip that FOOTHILL_CHIP names. Decided at the first call.
const Chip& current_chip();

/// Overrides FOOTHILL_CHIP, so that one process can test the operators of every chip.
void use_chip(std::string_view name);

}  // namespace foothill
