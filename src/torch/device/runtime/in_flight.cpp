#include "torch/device/runtime/in_flight.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/class_type.h>
#include <ATen/core/function.h>

#include <algorithm>
#include <utility>

namespace foothill::npu {

void InFlight::add(c10::IValue work, std::vector<Access> accesses) {
  works_.push_back({std::move(work), std::move(accesses)});
}

void InFlight::wait_before(const Access& access) {
  const auto conflicts = [&](const Access& other) {
    return (access.is_write || other.is_write) && access.tensor.is_alias_of(other.tensor) &&
           at::get_overlap_status(access.tensor, other.tensor) != at::MemOverlapStatus::No;
  };
  for (std::size_t i = works_.size(); i-- > 0;) {
    if (std::ranges::any_of(works_[i].accesses, conflicts)) wait(i);
  }
}

void InFlight::wait_for_all() {
  while (!works_.empty()) wait(0);
}

void InFlight::wait(std::size_t index) {
  const Work work = std::move(works_[index]);
  works_.erase(works_.begin() + static_cast<std::ptrdiff_t>(index));
  work.handle.toObjectRef().type()->getMethod("wait")({work.handle});
}

}  // namespace foothill::npu
