#pragma once

namespace foothill::npu {

/// Makes check_interrupt run Python's signal handlers.
void bind_interrupt();

}  // namespace foothill::npu
