#pragma once

#include "foothill/context.h"

namespace foothill::npu {

/// A context for kernels of that tier, on PyTorch's threads.
Context on_torch_threads(Isa isa);

}  // namespace foothill::npu
