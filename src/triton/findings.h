#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "triton/ir.h"

namespace foothill::triton {

enum class Fault : std::uint8_t { kOutOfBounds, kRace, kIgnoredIndices, kOverflow, kDtype };

/// Something that runs here, but may fail or go wrong on a chip.
struct Finding {
  Fault fault;
  Site site;
  std::string message;
  std::int64_t program = 0;
};

/// Words a finding. `where` is empty, or names a program.
Finding make_finding(Fault fault, const std::string& kernel, const std::string& where,
                     const Site& site, const std::string& detail);

const char* remedy(Fault fault);

/// The findings of a launch: for each line and fault, that of the first program.
class Findings {
 public:
  /// Any thread may call it.
  void add(Finding finding);
  const std::vector<Finding>& all() const { return findings_; }

 private:
  std::mutex mutex_;
  std::vector<Finding> findings_;
};

}  // namespace foothill::triton
