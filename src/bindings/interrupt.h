#pragma once

namespace foothill::npu {

/// Gives waits in C++ a way to run Python's signal handlers, and to release the GIL.
void bind_interrupt();

}  // namespace foothill::npu
