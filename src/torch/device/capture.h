#pragma once

#include <vector>

namespace foothill::npu {

struct Step;

/// Starts to record this thread's npu operators.
///
/// On a chip, captured work does not run. Here it must, for its shapes, so end_capture undoes its
/// effects on the tensors and generators that were there before.
void begin_capture();

/// The steps recorded since the last call.
std::vector<Step> take_steps();

void end_capture();

bool is_capturing();

/// For whatever would make the host wait for the device.
void refuse_if_capturing(const char* what);

}  // namespace foothill::npu
