#pragma once

namespace foothill::npu {

/// Makes PyTorch save an npu tensor's format with it, in upstream's words, and restore it.
void install_serialization();

}  // namespace foothill::npu
