#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "kernels/random/draw_steps.h"

namespace foothill {

/// Fills a dense array of a float type, or of int8, with the random numbers that `key` names.
void draw(Distribution distribution, std::uint64_t key, DType dtype, void* out, std::int64_t count,
          const Context& context);

}  // namespace foothill
