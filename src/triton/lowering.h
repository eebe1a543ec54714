#pragma once

#include <span>

#include "triton/bytecode.h"

namespace foothill::triton {

/// Flattens the first function, and chooses the step of each operation. Throws Unsupported, with
/// the line, for one that has none.
Bytecode lower(std::span<const Operation> functions);

}  // namespace foothill::triton
