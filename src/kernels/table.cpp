#include "kernels/table.h"

#include <array>

#include "kernels/cpu.h"
#include "kernels/targets.h"

namespace foothill {
namespace {

/// A tier starts from the portable kernels, and each target overwrites what it does better.
KernelTable assemble([[maybe_unused]] Isa isa) {
  KernelTable table{};
  portable::install(table);
#if defined(__x86_64__)
  const Cpu& cpu = this_cpu();
  if (isa == Isa::kAvx2 && cpu.avx2) {
    avx2::install(table);
    if (cpu.avx_vnni) avx_vnni::install(table);
  }
  if (isa >= Isa::kAvx512 && cpu.avx512) {
    avx512::install(table);
    if (cpu.avx512_vnni) avx512_vnni::install(table);
    // Intel's cores add on the ports that multiply, and their dot product of bfloat16 pairs is no
    // faster than two multiply-adds.
    if (cpu.avx512_bf16 && cpu.amd) avx512_amd::install(table);
    if (isa == Isa::kAmx && cpu.amx) amx::install(table);
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) {
    neon::install(table);
    if (this_cpu().neon_dot) neon_dot::install(table);
    if (this_cpu().neon_i8mm) neon_i8mm::install(table);
    if (this_cpu().neon_bf16) neon_bf16::install(table);
  }
#endif
  return table;
}

}  // namespace

const KernelTable& kernel_table(Isa isa) {
  static const auto tables = [] {
    std::array<KernelTable, kIsaCount> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = assemble(static_cast<Isa>(i));
    return all;
  }();
  require_available("Context: isa", isa);
  return tables[static_cast<std::size_t>(isa)];
}

}  // namespace foothill
