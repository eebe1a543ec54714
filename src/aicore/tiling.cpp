#include "aicore/tiling.h"

#include <vector>

#include "aicore/memory.h"
#include "aicore/text.h"
#include "support/integers.h"

namespace foothill::aicore {
namespace {

constexpr std::int64_t kSumBytes = 4;

/// How much of an operand stays in L1.
enum class Residence : std::uint8_t { kStreamed, kPanel, kWhole };

/// In order of importance: base tiles with tails, one core's traffic to global memory, all cores'
/// traffic, traffic from L1 to L0, and the bytes taken in L1.
using Cost = std::array<double, 5>;

/// The sizes of one core's share of a dimension.
std::vector<std::int64_t> shares(std::int64_t size, std::int64_t fixed, std::int64_t cores,
                                 std::int64_t alignment) {
  if (fixed > 0) return {smaller(fixed, size)};
  std::vector<std::int64_t> found{size};
  for (std::int64_t parts = 2; parts <= cores && size / parts >= kFractalRows; ++parts) {
    if (size % parts == 0 && size / parts % alignment == 0) found.push_back(size / parts);
  }
  return found;
}

std::vector<std::int64_t> base_sizes(std::int64_t share, std::int64_t fixed, std::int64_t limit) {
  if (fixed > 0) return {fixed};
  std::vector<std::int64_t> found;
  const std::int64_t largest = smaller(round_up(share, kFractalRows), limit);
  for (std::int64_t size = kFractalRows; size <= largest; size += kFractalRows) {
    if (share % kFractalRows != 0 || share % size == 0) found.push_back(size);
  }
  return found;
}

class Search {
 public:
  explicit Search(const TilingRequest& request)
      : request_(request),
        element_(size_of(request.types.a.element)),
        k_step_(larger(kBlockBytes / element_, kFractalRows)) {}

  std::optional<Tiling> run() {
    const auto [m, n, k] = request_.shape;
    const auto& [a, b, c, bias] = request_.types;
    Tiling tiling;
    tiling.m = request_.whole[0];
    tiling.n = request_.whole[1];
    tiling.k_a = request_.whole[2];
    tiling.k_b = request_.whole[3];
    tiling.is_bias = bias ? 1 : 0;
    const std::int64_t cores = request_.cores;
    const auto ms = shares(m, request_.single[0], cores,
                           alignment(m, a.is_nz && a.transposed, a.is_nz || c.is_nz));
    const auto ns = shares(n, request_.single[1], cores,
                           alignment(n, b.is_nz && !b.transposed, b.is_nz || c.is_nz));
    const auto ks = shares(k, request_.single[2], request_.split_k ? cores : 1, k_step_);
    for (const std::int64_t single_k : ks) {
      for (const std::int64_t single_n : ns) {
        for (const std::int64_t single_m : ms) {
          const std::int64_t tiles = ceil_div(m, single_m) * ceil_div(n, single_n);
          if (tiles > cores || tiles * ceil_div(k, single_k) > cores) continue;
          tiling.used_core_num = tiles * ceil_div(k, single_k);
          tiling.single_core_m = single_m;
          tiling.single_core_n = single_n;
          tiling.single_core_k = single_k;
          try_base_tiles(tiling);
        }
      }
    }
    return best_;
  }

 private:
  /// Shares keep to fractals in an NZ matrix, and wherever the size allows it.
  std::int64_t alignment(std::int64_t size, bool along_nz_rows, bool in_nz) const {
    if (along_nz_rows) return k_step_;
    return in_nz || size % kFractalRows == 0 ? kFractalRows : 1;
  }

  void try_base_tiles(Tiling tiling) {
    const CoreMemories& memories = request_.memories;
    const std::int64_t limit = memories.l0c / kSumBytes / kFractalRows;
    const auto widths = base_sizes(tiling.single_core_n, request_.base[1], limit);
    for (const std::int64_t base_m : base_sizes(tiling.single_core_m, request_.base[0], limit)) {
      for (const std::int64_t base_n : widths) {
        if (base_m * base_n * kSumBytes > memories.l0c) break;
        tiling.base_m = base_m;
        tiling.base_n = base_n;
        tiling.base_k = request_.base[2] > 0 ? request_.base[2] : deepest(tiling);
        const auto copies = [](std::int64_t size, std::int64_t room) {
          return 2 * size <= room ? 2 : 1;
        };
        tiling.db_l0a = copies(base_m * tiling.base_k * element_, memories.l0a);
        tiling.db_l0b = copies(base_n * tiling.base_k * element_, memories.l0b);
        tiling.db_l0c = copies(base_m * base_n * kSumBytes, memories.l0c);
        try_residences(tiling);
      }
    }
  }

  /// The largest base_k that leaves room for double buffering, and divides k if any does.
  std::int64_t deepest(const Tiling& tiling) const {
    const CoreMemories& memories = request_.memories;
    const std::int64_t in_l0 = smaller(memories.l0a / tiling.base_m, memories.l0b / tiling.base_n);
    const std::int64_t in_l1 = (memories.l1 - tiling.is_bias * tiling.base_n * kSumBytes) /
                               (tiling.base_m + tiling.base_n);
    const std::int64_t padded = round_up(tiling.single_core_k, k_step_);
    std::int64_t depth = round_down(smaller(smaller(in_l0, in_l1) / 2 / element_, padded), k_step_);
    while (depth > k_step_ && padded % depth != 0) depth -= k_step_;
    return larger(depth, k_step_);
  }

  void try_residences(Tiling tiling) {
    using enum Residence;
    const std::int64_t m_tiles = ceil_div(tiling.single_core_m, tiling.base_m);
    const std::int64_t n_tiles = ceil_div(tiling.single_core_n, tiling.base_n);
    const std::int64_t k_tiles = ceil_div(tiling.single_core_k, tiling.base_k);
    for (const std::int64_t order : {0, 1}) {
      if (request_.iterate_order.value_or(order) != order) continue;
      tiling.iterate_order = order;
      for (const Residence a : {kStreamed, kPanel, kWhole}) {
        tiling.step_m = a == kWhole ? m_tiles : 1;
        tiling.step_k_a = a == kStreamed ? 1 : k_tiles;
        tiling.depth_a1 = a == kStreamed ? 2 : tiling.step_m * k_tiles;
        for (const Residence b : {kStreamed, kPanel, kWhole}) {
          tiling.step_n = b == kWhole ? n_tiles : 1;
          tiling.step_k_b = b == kStreamed ? 1 : k_tiles;
          tiling.depth_b1 = b == kStreamed ? 2 : tiling.step_n * k_tiles;
          // A panel is of use only while the other operand's index is the one that advances.
          const bool keeps_a = a == kWhole || (a == kPanel && order == 1);
          const bool keeps_b = b == kWhole || (b == kPanel && order == 0);
          consider(tiling, keeps_a ? 1 : n_tiles, keeps_b ? 1 : m_tiles);
        }
      }
    }
  }

  void consider(Tiling tiling, std::int64_t a_loads, std::int64_t b_loads) {
    const CoreMemories needed = memory_needed(tiling, request_.types);
    const CoreMemories& room = request_.memories;
    if (needed.l0a > room.l0a || needed.l0b > room.l0b || needed.l0c > room.l0c ||
        needed.l1 > room.l1 || needed.unified > room.unified) {
      return;
    }
    const auto real = [](std::int64_t value) { return static_cast<double>(value); };
    const std::int64_t m = tiling.single_core_m;
    const std::int64_t n = tiling.single_core_n;
    const double a_bytes = real(m * tiling.single_core_k * element_);
    const double b_bytes = real(n * tiling.single_core_k * element_);
    const double traffic = a_bytes * real(a_loads) + b_bytes * real(b_loads) +
                           real(m * n * size_of(request_.types.c.element));
    const Cost cost{
        real((m % tiling.base_m != 0 ? 1 : 0) + (n % tiling.base_n != 0 ? 1 : 0)), traffic,
        traffic * real(tiling.used_core_num),
        a_bytes * real(ceil_div(n, tiling.base_n)) + b_bytes * real(ceil_div(m, tiling.base_m)),
        real(needed.l1)};
    if (best_ && cost >= best_cost_) return;
    tiling.share_l1_size = needed.l1;
    tiling.share_l0c_size = needed.l0c;
    best_ = tiling;
    best_cost_ = cost;
  }

  const TilingRequest& request_;
  std::int64_t element_;
  std::int64_t k_step_;
  std::optional<Tiling> best_;
  Cost best_cost_{};
};

}  // namespace

void MatmulTypes::check(std::string_view function) const {
  using enum Element;
  const auto require = [&](const char* argument, Element type, ElementSet types) {
    if (types.has(type)) return;
    refuse(function, {argument, " must be ", types.listed(), ", but got ", name(type)});
  };
  const ElementSet floats{kFloat16, kBFloat16, kFloat32};
  require("a", a.element, floats | ElementSet{kInt8});
  require("b", b.element, {a.element});
  const bool integers = !is_float(a.element);
  require("c", c.element, floats | (integers ? ElementSet{kInt8, kInt32} : ElementSet{kInt8}));
  if (bias) require("bias", *bias, integers ? ElementSet{kInt32} : ElementSet{a.element, kFloat32});
}

CoreMemories memory_needed(const Tiling& tiling, const MatmulTypes& types) {
  // A tiling written by hand may hold anything.
  const auto times = [](std::int64_t copies, std::int64_t size) {
    constexpr std::int64_t kHuge = std::int64_t{1} << 60;
    return copies > kHuge / size ? kHuge : larger(copies, 1) * size;
  };
  const std::int64_t a_tile = tiling.base_m * tiling.base_k * size_of(types.a.element);
  const std::int64_t b_tile = tiling.base_n * tiling.base_k * size_of(types.b.element);
  const std::int64_t sums = tiling.base_m * tiling.base_n;
  const std::int64_t bias = tiling.is_bias != 0 ? tiling.base_n * kSumBytes : 0;
  return {.unified = types.c.is_global ? 0 : sums * size_of(types.c.element),
          .l1 = times(tiling.depth_a1, a_tile) + times(tiling.depth_b1, b_tile) + bias,
          .l0a = times(tiling.db_l0a, a_tile),
          .l0b = times(tiling.db_l0b, b_tile),
          .l0c = times(tiling.db_l0c, sums * kSumBytes)};
}

std::optional<Tiling> search_tiling(const TilingRequest& request) {
  constexpr const char* kFunction = "get_tiling";
  request.types.check(kFunction);
  require_range(kFunction, "the number of cores", request.cores, 1, UINT16_MAX);
  for (const std::int64_t size : request.whole) {
    require_range(kFunction, "each size of the original shape", size, 1, kMaxDimension);
  }
  for (std::size_t axis = 0; axis < 3; ++axis) {
    require_range(kFunction, "each size of the shape", request.shape[axis], 1, kMaxDimension);
    require_range(kFunction, "each fixed base size", request.base[axis], 0, UINT16_MAX);
    if (request.base[axis] % kFractalRows != 0) {
      refuse(kFunction,
             {"a fixed base size must be a multiple of 16, but got ", request.base[axis]});
    }
  }
  return Search(request).run();
}

}  // namespace foothill::aicore
