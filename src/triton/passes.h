#pragma once

#include "triton/bytecode.h"

namespace foothill::triton {

/// Makes products accumulate in place, drops unused instructions, and finds where blocks die.
void optimise(Routine& routine, const Bytecode& code);

}  // namespace foothill::triton
