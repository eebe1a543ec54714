#pragma once

#include <cstdint>

namespace foothill {

/// What this CPU and its operating system support. Each flag includes what its code needs.
struct Cpu {
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512 = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool amd = false;
  bool amx = false;  ///< The process still needs may_use_amx().
  bool neon_dot = false;
  bool neon_i8mm = false;
  bool neon_bf16 = false;
  std::int64_t l2_bytes = 0;
};

const Cpu& this_cpu();

/// Asks Linux, once, for leave to use the AMX registers. It refuses, for one, when a thread has a
/// signal stack too small to save them.
bool may_use_amx();

}  // namespace foothill
