#include "kernels/rowwise/copy_blocks.h"

#include <cstddef>
#include <cstring>
#include <ranges>
#include <vector>

#include "support/parallel.h"

namespace foothill {
namespace {

/// A block as runs of `run` bytes along `axes`, the innermost first. Strides count bytes.
struct Runs {
  Runs(std::int64_t element_bytes, std::span<const BlockAxis> block) : run(element_bytes) {
    for (const BlockAxis& axis : block | std::views::reverse) {
      const BlockAxis in_bytes{axis.size, axis.to_stride * element_bytes,
                               axis.from_stride * element_bytes};
      if (axis.size == 1) continue;
      if (axes.empty() && in_bytes.to_stride == run && in_bytes.from_stride == run) {
        run *= axis.size;
      } else {
        axes.push_back(in_bytes);
        count *= axis.size;
      }
    }
    if (axes.empty()) axes.push_back({1, 0, 0});
  }

  std::int64_t run;
  std::int64_t count = 1;
  std::vector<BlockAxis> axes;
};

/// A short run is one move if its length kRun is known. 0 stands for any length.
template <int kRun>
void copy_runs(const Runs& runs, std::size_t axis, const std::byte* from, std::byte* to) {
  const auto [size, to_stride, from_stride] = runs.axes[axis];
  for (std::int64_t i = 0; i < size; ++i, from += from_stride, to += to_stride) {
    if (axis > 0) {
      copy_runs<kRun>(runs, axis - 1, from, to);
    } else {
      std::memcpy(to, from, kRun > 0 ? kRun : runs.run);
    }
  }
}

auto copier_of(std::int64_t run) {
  switch (run) {
    case 1:
      return copy_runs<1>;
    case 2:
      return copy_runs<2>;
    case 4:
      return copy_runs<4>;
    case 32:
      return copy_runs<32>;
    default:
      return copy_runs<0>;
  }
}

/// Spreads stretches of the output among the workers.
int owner_of(std::int64_t offset, int workers) {
  constexpr int kStretchBits = 15;
  const std::uint32_t hash = static_cast<std::uint32_t>(offset >> kStretchBits) * 0x9E3779B9;
  return static_cast<int>(std::uint64_t{hash} * workers >> 32);
}

}  // namespace

void copy_blocks(const void* in, void* out, std::int64_t element_bytes,
                 std::span<const BlockAxis> block, std::span<const BlockCopy> copies,
                 const Context& context) {
  const Runs runs(element_bytes, block);
  if (runs.run == 0 || runs.count == 0) return;
  const auto copy = copier_of(runs.run);
  const double cycles = static_cast<double>(runs.count) * (2 + static_cast<double>(runs.run) / 16);
  const int workers = useful_threads(context, cycles * static_cast<double>(copies.size()));
  // A place has one owner, who makes all the copies to it in their order.
  run_workers(context, workers, workers, [&](const auto& next) {
    while (const auto worker = next()) {
      for (const auto [to, from] : copies) {
        if (owner_of(to * element_bytes, workers) != *worker) continue;
        copy(runs, runs.axes.size() - 1, static_cast<const std::byte*>(in) + from * element_bytes,
             static_cast<std::byte*>(out) + to * element_bytes);
      }
    }
  });
}

}  // namespace foothill
