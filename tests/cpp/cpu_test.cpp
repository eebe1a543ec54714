#include "kernels/cpu.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

namespace foothill::test {
namespace {

// Otherwise a run on an emulated CPU could pass without reaching the kernels that it is there for.
TEST(Cpu, HasWhatTheEmulatorOffers) {
  const char* offered = std::getenv("EMULATED_FEATURES");
  if (offered == nullptr) GTEST_SKIP() << "tools/test_emulated.sh runs this";
  const Cpu& cpu = this_cpu();
  std::string found = "base";
  if (cpu.avx2) found += "+avx2";
  if (cpu.avx_vnni) found += "+vnni";
  if (cpu.avx512) found += "+avx512";
  if (cpu.neon_dot) found += "+dot";
  if (cpu.neon_i8mm) found += "+i8mm";
  if (cpu.neon_bf16) found += "+bf16";
  EXPECT_EQ(found, offered);
}

}  // namespace
}  // namespace foothill::test
