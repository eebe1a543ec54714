#include "kernels/cpu.h"

#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace foothill {
namespace {

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(unsigned number, unsigned part) {
  Leaf leaf;
  __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

/// XCR0: the register sets that the operating system saves.
unsigned saved_registers() {
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

bool has(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

void read_features(Cpu& cpu) {
  constexpr unsigned kYmmState = 0x6;
  constexpr unsigned kZmmState = 0xE0;
  constexpr unsigned kTileState = 0x60000;
  constexpr unsigned kAvxVnni = 1U << 4;
  constexpr unsigned kAvx512Bf16 = 1U << 5;
  constexpr unsigned kAmxBf16TileInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  cpu.amd = cpuid(0, 0).ebx == signature_AMD_ebx;
  if (!has(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
  const unsigned state = saved_registers();
  const Leaf main = cpuid(7, 0);
  const Leaf more = main.eax >= 1 ? cpuid(7, 1) : Leaf{};
  cpu.avx2 = has(state, kYmmState) && has(main.ebx, bit_AVX2);
  cpu.avx_vnni = cpu.avx2 && has(more.eax, kAvxVnni);
  cpu.avx512 = cpu.avx2 && has(state, kZmmState) &&
               has(main.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  cpu.avx512_vnni = cpu.avx512 && has(main.ecx, bit_AVX512VNNI);
  cpu.avx512_bf16 = cpu.avx512_vnni && has(more.eax, kAvx512Bf16);
  cpu.amx = cpu.avx512_bf16 && has(state, kTileState) && has(main.edx, kAmxBf16TileInt8);
}

bool request_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#else

void read_features([[maybe_unused]] Cpu& cpu) {
#if defined(__aarch64__)
  cpu.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  cpu.neon_i8mm = cpu.neon_dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  cpu.neon_bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#endif
}

bool request_amx() { return false; }

#endif

Cpu detect() {
  constexpr std::int64_t kUsualL2Bytes = std::int64_t{512} << 10;
  Cpu cpu;
  read_features(cpu);
#if defined(_SC_LEVEL2_CACHE_SIZE)
  cpu.l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  if (cpu.l2_bytes <= 0) cpu.l2_bytes = kUsualL2Bytes;
  return cpu;
}

}  // namespace

const Cpu& this_cpu() {
  static const Cpu cpu = detect();
  return cpu;
}

bool may_use_amx() {
  static const bool granted = this_cpu().amx && request_amx();
  return granted;
}

}  // namespace foothill
