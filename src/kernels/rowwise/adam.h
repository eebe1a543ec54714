#pragma once

#include "foothill/context.h"
#include "kernels/rowwise/adam_steps.h"

namespace foothill {

/// One step of Adam on `count` parameters, in one pass.
void adam(const AdamRule& rule, const AdamState& state, std::int64_t count, const Context& context);

}  // namespace foothill
