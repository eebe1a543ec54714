#pragma once

#include "foothill/context.h"
#include "kernels/elementwise/loop.h"

namespace foothill::fusion {

/// Takes the rows through the whole program in blocks that stay in L1.
void evaluate(Loop loop, const Context& context);

}  // namespace foothill::fusion
