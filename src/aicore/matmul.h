#pragma once

#include <cstdint>
#include <optional>

#include "aicore/core.h"
#include "aicore/tiling.h"

namespace foothill::aicore {

/// asc.adv.Matmul: one core's share of a product, on the kernel library's GEMM. It does its own
/// waiting, so its accesses need no flags.
class Matmul {
 public:
  Matmul(Core& core, const MatmulTypes& types);

  void init(Core& core, const Tiling& tiling);
  /// The matrices that hold the share. `c_columns` is 0 if C is `n` wide.
  void set_whole_shape(Core& core, std::int64_t m, std::int64_t n, std::int64_t k_a,
                       std::int64_t k_b, std::int64_t c_columns);
  /// The share. A size of -1 stays as it is.
  void set_single_shape(Core& core, const Mnk& shape);

  void set_a(Core& core, const Tensor& tensor, bool transposed);
  void set_b(Core& core, const Tensor& tensor, bool transposed);
  void set_bias(Core& core, const std::optional<Tensor>& tensor);
  /// Packed words: a 19-bit scale in bits 13 to 31, and a 9-bit offset in bits 37 to 45.
  void set_quant_vector(Core& core, const Tensor& tensor);
  void set_quant_scalar(std::uint64_t word);

  /// Computes the next base tile, or adds it to the last. Returns false after the last one.
  bool iterate(Core& core, bool accumulate);
  /// Writes that tile to its place in C, or if `sequential` densely at the start of `dst`.
  void get_c(Core& core, const Tensor& dst, Atomic atomic, bool sequential);
  void iterate_all(Core& core, const Tensor& dst, Atomic atomic);
  void end();

 private:
  struct Tile {
    std::int64_t row;
    std::int64_t column;
    std::int64_t rows;
    std::int64_t columns;
  };
  struct Input {
    Tensor tensor;
    bool transposed;
  };
  class Layout;

  void issue(Core& core, const char* instruction) const;
  Input input(Core& core, const char* argument, const MatrixType& type, const Tensor& tensor,
              bool transposed);
  Tile tile_at(std::int64_t row, std::int64_t column, std::int64_t rows,
               std::int64_t columns) const;
  Bytes multiply(Core& core, const Tile& tile) const;
  Bytes finish(Core& core, const Tile& tile, const Bytes& sums) const;
  Layout output_layout(Core& core, const Tensor& dst, Atomic atomic) const;

  MatmulTypes types_;
  std::optional<Tiling> tiling_;
  std::int64_t c_columns_ = 0;
  std::optional<Input> a_;
  std::optional<Input> b_;
  std::optional<Tensor> bias_;
  std::optional<Tensor> quant_vector_;
  std::optional<std::uint64_t> quant_scalar_;
  std::int64_t next_tile_ = 0;
  std::optional<Tile> tile_;  ///< The one whose sums are in L0C.
  Bytes sums_;
};

}  // namespace foothill::aicore
