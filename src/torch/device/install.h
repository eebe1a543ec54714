#pragma once

namespace foothill::npu {

/// Makes PyTorch's PrivateUse1 device an npu. A bad setting throws before anything has changed, and
/// a second call does nothing.
void install();

}  // namespace foothill::npu
