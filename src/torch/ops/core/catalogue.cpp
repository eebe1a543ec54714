#include "torch/ops/core/catalogue.h"

namespace foothill::npu {
namespace {

std::vector<Entry>& all_entries() {
  static std::vector<Entry> entries;
  return entries;
}

}  // namespace

Entries::Entries(std::initializer_list<Entry> entries) {
  all_entries().insert(all_entries().end(), entries);
}

const std::vector<Entry>& catalogue() { return all_entries(); }

}  // namespace foothill::npu
