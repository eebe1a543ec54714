#pragma once

#include <functional>

#include "foothill/isa.h"

namespace foothill {

/// Calls `body(0)` to `body(count - 1)`, on as many threads as it likes, and returns when all have.
/// It passes on an exception that `body` throws.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& body)>;

/// Where a kernel runs. Results depend on the tier in their last bits, and never on the threads.
struct Context {
  Isa isa = default_isa();
  int threads = 1;                     ///< The largest count that parallel_for is given.
  ParallelFor parallel_for = nullptr;  ///< Needed for more than one thread.
};

}  // namespace foothill
