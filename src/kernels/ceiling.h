// What this machine can do at best, measured now, for a benchmark to compare a kernel with.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// Multiply-adds a second, by the instructions that the tier uses for this type, on registers
/// alone.
double multiply_ceiling(DType dtype, const Context& context);

/// Bytes a second, reading the same `size` bytes again and again.
double read_ceiling(std::int64_t size, const Context& context);

}  // namespace foothill
