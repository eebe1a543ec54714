// What the manual says of each operator, kept beside its code.

#pragma once

#include <initializer_list>
#include <string>
#include <vector>

namespace foothill::npu {

struct Entry {
  /// As in `torch.ops`, without the overload: "npu::npu_gelu".
  std::string name;
  /// A tuned kernel does the bulk of the work.
  bool tuned = true;
  /// Arguments that raise NotImplementedError unless left at their defaults: "a, b".
  std::string lacks = {};
  /// Values or combinations that raise NotImplementedError, in a few words.
  std::string limits = {};
  /// Autograd follows its parts. One with a gradient of its own need not say so.
  bool autograd = false;
};

/// Adds entries when the library loads. A composed operator adds its own.
struct Entries {
  Entries(std::initializer_list<Entry> entries);
};

const std::vector<Entry>& catalogue();

}  // namespace foothill::npu
