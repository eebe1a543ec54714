#include "foothill/isa.h"

#include <array>
#include <string>

#include "kernels/cpu.h"
#include "kernels/table.h"
#include "support/check.h"
#include "support/settings.h"

namespace foothill {
namespace {

constexpr std::array<std::string_view, kIsaCount> kNames{"portable", "neon", "avx2", "avx512",
                                                         "amx"};

bool is_available(Isa isa) {
  switch (isa) {
    case Isa::kPortable:
      return true;
    case Isa::kNeon:
#if defined(__aarch64__)
      return true;
#else
      return false;
#endif
    case Isa::kAvx2:
      return this_cpu().avx2;
    case Isa::kAvx512:
      return this_cpu().avx512;
    case Isa::kAmx:
      return may_use_amx();
  }
  return false;
}

Isa choose_isa() {
  const auto choice = read_choice("FOOTHILL_ISA", kNames);
  if (!choice) return available_isas().front();
  const auto isa = static_cast<Isa>(*choice);
  require_available("FOOTHILL_ISA", isa);
  return isa;
}

}  // namespace

std::string_view name(Isa isa) {
  const auto index = static_cast<std::size_t>(isa);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
  for (const Isa isa : {Isa::kAmx, Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kPortable}) {
    if (is_available(isa)) isas.push_back(isa);
  }
  return isas;
}

void require_available(const char* source, Isa isa) {
  if (is_available(isa)) return;
  std::string listed;
  for (const Isa other : available_isas()) {
    listed.append(listed.empty() ? "" : ", ").append(name(other));
  }
  fail(source, " must be a tier that this machine can run (", listed, "), but got ", name(isa));
}

Isa default_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace foothill
