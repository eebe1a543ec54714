#include "kernels/rowwise/adam.h"

#include "kernels/table.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {

void adam(const AdamRule& rule, const AdamState& state, std::int64_t count,
          const Context& context) {
  constexpr std::int64_t kRun = 1024;
  const AdamTable& steps = kernel_table(context.isa).adam;
  for_each_range(context, ceil_div(count, kRun), 2 * kRun, [&](auto begin, auto end) {
    steps.step(rule, state, begin * kRun, smaller(end * kRun, count) - begin * kRun);
  });
}

}  // namespace foothill
