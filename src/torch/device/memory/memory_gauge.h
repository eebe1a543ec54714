#pragma once

#include <cstdint>

namespace foothill::npu {

/// Notes the bytes that a device's tensors hold now. Calls must not overlap.
///
/// Under `foothill run` the figures live in a mapped file, which outlasts a killed process.
void record_allocated(int device, std::int64_t bytes);

/// The most that was ever recorded. Unlike PyTorch's peak, a program cannot reset it.
std::int64_t lifetime_peak(int device);

}  // namespace foothill::npu
