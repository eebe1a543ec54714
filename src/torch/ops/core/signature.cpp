#include "torch/ops/core/signature.h"

#include <ranges>
#include <utility>

namespace foothill::npu {

Signature::Signature(c10::FunctionSchema schema, std::string op)
    : schema_(std::move(schema)), op_(std::move(op)) {
  TORCH_INTERNAL_ASSERT(schema_.arguments().size() <= 64, op_, " has over 64 arguments");
  slots_.fill(-1);
  for (const c10::Argument& argument : schema_.arguments()) {
    const Name name(argument.name().c_str());
    std::size_t slot = name.hash % kSlots;
    while (slots_[slot] >= 0) slot = (slot + 1) % kSlots;
    slots_[slot] = static_cast<std::int8_t>(hashes_.size());
    hashes_.push_back(name.hash);
  }
}

std::vector<int> Signature::positions(std::string_view names) const {
  std::vector<int> found;
  for (const std::string& name : split_names(names)) {
    found.push_back(find(name.c_str()));
    TORCH_INTERNAL_ASSERT(found.back() >= 0, op_, " has no argument ", name);
  }
  return found;
}

std::vector<std::string> split_names(std::string_view names) {
  std::vector<std::string> words;
  for (const auto part : std::views::split(names, ',')) {
    std::erase(words.emplace_back(part.begin(), part.end()), ' ');
  }
  return words;
}

}  // namespace foothill::npu
