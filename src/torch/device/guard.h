#pragma once

namespace foothill::npu {

/// Gives PyTorch the device guard, and with it streams and events.
void install_guard();

}  // namespace foothill::npu
