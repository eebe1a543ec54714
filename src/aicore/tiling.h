// How a matrix product is cut up: among cores, and on each core into base tiles for the cube unit.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "aicore/element.h"
#include "chip/chip.h"

namespace foothill::aicore {

/// The cube unit works on squares of this many rows, each 32 bytes long.
inline constexpr std::int64_t kFractalRows = 16;

/// Keeps every count of elements or bytes far from overflow.
inline constexpr std::int64_t kMaxDimension = std::int64_t{1} << 28;

struct MatrixType {
  Element element = Element::kFloat16;
  bool is_global = true;
  bool is_nz = false;
  bool transposed = false;
};

struct MatmulTypes {
  MatrixType a;
  MatrixType b;
  MatrixType c;
  std::optional<Element> bias;

  /// The type of the sums.
  Element accumulator() const { return is_float(a.element) ? Element::kFloat32 : Element::kInt32; }

  /// Throws unless the cube unit has this combination.
  void check(std::string_view function) const;
};

/// TCubeTiling.
struct Tiling {
  std::int64_t used_core_num = 0;
  std::int64_t m = 0, n = 0, k_a = 0, k_b = 0;
  std::int64_t single_core_m = 0, single_core_n = 0, single_core_k = 0;
  std::int64_t base_m = 0, base_n = 0, base_k = 0;
  std::int64_t depth_a1 = 0, depth_b1 = 0;  ///< How many base tiles of each operand L1 holds.
  std::int64_t step_m = 0, step_n = 0, step_k_a = 0, step_k_b = 0;  ///< And their arrangement.
  std::int64_t is_bias = 0;
  std::int64_t iterate_order = 0;                   ///< 0: m advances first. 1: n does.
  std::int64_t db_l0a = 0, db_l0b = 0, db_l0c = 0;  ///< 2 for double buffering, or else 1.
  std::int64_t share_l1_size = 0, share_l0c_size = 0, share_ub_size = 0;
};

/// The bytes of each memory that a tiling takes.
CoreMemories memory_needed(const Tiling& tiling, const MatmulTypes& types);

using Mnk = std::array<std::int64_t, 3>;

struct TilingRequest {
  MatmulTypes types;
  Mnk shape{};
  std::array<std::int64_t, 4> whole{};  ///< m, n, k_a and k_b of the matrices that hold it.
  std::int64_t cores = 1;
  Mnk single{};  ///< Sizes that the caller fixes, and 0 for the others. So too the next.
  Mnk base{};
  std::optional<std::int64_t> iterate_order;
  bool split_k = false;
  CoreMemories memories{};
};

/// The tiling with the least traffic to global memory on each core, if any fits. What the caller
/// leaves free divides exactly: see docs/kernel-language.md.
std::optional<Tiling> search_tiling(const TilingRequest& request);

}  // namespace foothill::aicore
