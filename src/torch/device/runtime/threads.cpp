#include "torch/device/runtime/threads.h"

#include <ATen/Parallel.h>

namespace foothill::npu {
namespace {

void run_on_torch_threads(int count, const std::function<void(int)>& body) {
  at::parallel_for(0, count, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(static_cast<int>(i));
  });
}

}  // namespace

Context on_torch_threads(Isa isa) {
  return {isa, at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_torch_threads};
}

}  // namespace foothill::npu
