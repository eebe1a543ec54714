// A machine whose `amx` tier runs on the model. The linker takes these definitions in place of
// those in kernels/cpu.cpp and kernels/table.cpp.

#include "amx_model/target.h"
#include "kernels/cpu.h"
#include "kernels/table.h"
#include "kernels/targets.h"

namespace foothill {
namespace {

/// The portable kernels stand in for those of AVX-512.
KernelTable assemble(bool with_tiles) {
  KernelTable table{};
  portable::install(table);
  if (!with_tiles) return table;
  table.gemm.by_int8.large = {};  // Every CPU with tiles has VNNI, and so no use for this.
  amx_model::install(table);
  return table;
}

}  // namespace

const Cpu& this_cpu() {
  static constexpr Cpu kCpu{.amx = true, .l2_bytes = 2 << 20};
  return kCpu;
}

bool may_use_amx() { return true; }

const KernelTable& kernel_table(Isa isa) {
  static const KernelTable plain = assemble(false);
  static const KernelTable tiled = assemble(true);
  return isa == Isa::kAmx ? tiled : plain;
}

}  // namespace foothill
