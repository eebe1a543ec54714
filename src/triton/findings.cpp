#include "triton/findings.h"

#include <algorithm>
#include <array>
#include <utility>

namespace foothill::triton {
namespace {

struct Wording {
  const char* name;
  const char* remedy;
};

const Wording& wording(Fault fault) {
  static constexpr std::array<Wording, 5> kWordings{{
      {"out of bounds", "Check the offsets and the mask, above all of the last block."},
      {"race between programs", "Give each program its own addresses, or use an atomic operation."},
      {"ignored indices", "Reduce with positions along the axis, and add any offset afterwards."},
      {"ub overflow", "Use smaller blocks, and a loop over them."},
      {"unsupported dtype", "Use float32, float16 or bfloat16."},
  }};
  return kWordings[static_cast<std::size_t>(fault)];
}

}  // namespace

Finding make_finding(Fault fault, const std::string& kernel, const std::string& where,
                     const Site& site, const std::string& detail) {
  return {fault, site,
          std::string(wording(fault).name) + " in kernel " + kernel + (where.empty() ? "" : ", ") +
              where + ": " + detail};
}

const char* remedy(Fault fault) { return wording(fault).remedy; }

void Findings::add(Finding finding) {
  const std::lock_guard lock(mutex_);
  const auto known = std::ranges::find_if(findings_, [&](const Finding& other) {
    return other.fault == finding.fault && other.site == finding.site;
  });
  if (known == findings_.end()) {
    findings_.push_back(std::move(finding));
  } else if (finding.program < known->program) {
    *known = std::move(finding);
  }
}

}  // namespace foothill::triton
