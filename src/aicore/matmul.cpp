#include "aicore/matmul.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "aicore/arithmetic.h"
#include "foothill/matmul.h"
#include "support/integers.h"
#include "support/quant_param.h"

namespace foothill::aicore {
namespace {

/// iterate_all works in squares of this size, which bounds its working memory.
constexpr std::int64_t kChunk = 512;

Footprint elements(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  Footprint footprint;
  footprint.add(first * size_of(tensor.type), count * size_of(tensor.type));
  return footprint;
}

}  // namespace

/// A matrix in memory, as strips of columns that lie one after another. ND has a single strip.
class Matmul::Layout {
 public:
  /// `fractal_columns` is the width of a strip if the matrix is NZ.
  Layout(const MatrixType& type, std::int64_t rows, std::int64_t columns,
         std::int64_t fractal_columns)
      : size_(size_of(type.element)),
        is_nz_(type.is_nz),
        pitch_(type.is_nz ? fractal_columns : columns),
        strip_(round_up(rows, kFractalRows) * pitch_) {}

  /// Returns the tile densely, row by row.
  Bytes read(Core& core, const char* argument, const Tensor& tensor, const Tile& tile) const {
    Bytes stored = core.read(argument, tensor, footprint(core, argument, tensor, tile));
    return is_nz_ ? reordered(stored, tile, true) : stored;
  }

  void write(Core& core, const Tensor& dst, const Tile& tile, Bytes dense, Atomic atomic) const {
    core.write("c", dst, footprint(core, "c", dst, tile),
               is_nz_ ? reordered(dense, tile, false) : std::move(dense), atomic);
  }

 private:
  /// How many columns of the tile lie in one strip, from `column` on.
  std::int64_t width_at(const Tile& tile, std::int64_t column) const {
    const std::int64_t rest = tile.column + tile.columns - column;
    return is_nz_ ? smaller(rest, pitch_ - column % pitch_) : rest;
  }

  Footprint footprint(Core& core, const char* argument, const Tensor& tensor,
                      const Tile& tile) const {
    // Listing the rows of an absurd shape would take all the memory there is.
    core.require_reach(argument, tensor, Footprint(tile.rows * tile.columns * size_));
    Footprint bytes;
    for (std::int64_t column = tile.column; column < tile.column + tile.columns;) {
      const std::int64_t width = width_at(tile, column);
      const std::int64_t first = is_nz_ ? column / pitch_ * strip_ + column % pitch_ : column;
      bytes.add_rows((first + tile.row * pitch_) * size_, tile.rows, width * size_, pitch_ * size_);
      column += width;
    }
    return bytes;
  }

  /// Between the order of footprint(), which is strip by strip, and dense rows.
  Bytes reordered(const Bytes& in, const Tile& tile, bool to_dense) const {
    Bytes out(in.size());
    std::int64_t stored = 0;
    for (std::int64_t column = 0; column < tile.columns;) {
      const std::int64_t width = width_at(tile, tile.column + column);
      for (std::int64_t row = 0; row < tile.rows; ++row, stored += width * size_) {
        const std::int64_t dense = (row * tile.columns + column) * size_;
        std::memcpy(&out[to_dense ? dense : stored], &in[to_dense ? stored : dense], width * size_);
      }
      column += width;
    }
    return out;
  }

  std::int64_t size_;
  bool is_nz_;
  std::int64_t pitch_;
  std::int64_t strip_;
};

Matmul::Matmul(Core& core, const MatmulTypes& types) : types_(types) {
  core.issue("Matmul");
  types.check("Matmul");
}

void Matmul::issue(Core& core, const char* instruction) const {
  core.issue(instruction);
  if (!tiling_) core.refuse({"the Matmul must have a tiling: call register_matmul or init first"});
}

void Matmul::init(Core& core, const Tiling& tiling) {
  core.issue("register_matmul");
  const std::initializer_list<std::pair<const char*, std::int64_t>> sizes{
      {"tiling.m", tiling.m},
      {"tiling.n", tiling.n},
      {"tiling.k_a", tiling.k_a},
      {"tiling.k_b", tiling.k_b},
      {"tiling.single_core_m", tiling.single_core_m},
      {"tiling.single_core_n", tiling.single_core_n},
      {"tiling.single_core_k", tiling.single_core_k},
      {"tiling.base_m", tiling.base_m},
      {"tiling.base_n", tiling.base_n},
      {"tiling.base_k", tiling.base_k}};
  for (const auto& [field, size] : sizes) core.require_range(field, size, 1, kMaxDimension);
  core.require_range("tiling.iterate_order", tiling.iterate_order, 0, 1);
  if (tiling.base_m % kFractalRows != 0 || tiling.base_n % kFractalRows != 0) {
    core.report(Fault::kMisaligned, {"needs base_m and base_n in multiples of 16, but got ",
                                     tiling.base_m, " and ", tiling.base_n});
  }
  const CoreMemories needed = memory_needed(tiling, types_);
  const Chip& chip = core.launch().chip();
  const std::initializer_list<std::pair<Space, std::int64_t>> demands{{Space::kL0A, needed.l0a},
                                                                      {Space::kL0B, needed.l0b},
                                                                      {Space::kL0C, needed.l0c},
                                                                      {Space::kL1, needed.l1}};
  for (const auto& [space, size] : demands) {
    if (size <= capacity(space, chip)) continue;
    const std::string detail = join({"has a tiling that needs ", size, " bytes of ", name(space),
                                     ", but ", chip.name, " has ", capacity(space, chip)});
    if (size > capacity(space, chip) * kChunk) core.abort(Fault::kOverflow, {detail});
    core.report(Fault::kOverflow, {detail});
  }
  tiling_ = tiling;
  c_columns_ = 0;
  end();
}

void Matmul::set_whole_shape(Core& core, std::int64_t m, std::int64_t n, std::int64_t k_a,
                             std::int64_t k_b, std::int64_t c_columns) {
  issue(core, "set_org_shape");
  for (const std::int64_t size : {m, n, k_a, k_b}) {
    core.require_range("each size", size, 1, kMaxDimension);
  }
  core.require_range("org_kc", c_columns, 0, kMaxDimension);
  tiling_->m = m;
  tiling_->n = n;
  tiling_->k_a = k_a;
  tiling_->k_b = k_b;
  c_columns_ = c_columns;
}

void Matmul::set_single_shape(Core& core, const Mnk& shape) {
  issue(core, "set_single_shape");
  const std::array sizes{&tiling_->single_core_m, &tiling_->single_core_n, &tiling_->single_core_k};
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (shape[axis] == -1) continue;
    core.require_range("each size", shape[axis], 1, kMaxDimension);
    *sizes[axis] = shape[axis];
  }
  next_tile_ = 0;
}

Matmul::Input Matmul::input(Core& core, const char* argument, const MatrixType& type,
                            const Tensor& tensor, bool transposed) {
  core.require_type(argument, tensor, {type.element});
  if (tensor.is_global() != type.is_global) {
    core.refuse({argument, " must be ", type.is_global ? "in global memory" : "on the chip",
                 ", as its MatmulType says, but is in ", name(tensor.memory->space)});
  }
  if (transposed && !type.transposed) {
    core.refuse({argument, " may be transposed only if its MatmulType has is_trans=True"});
  }
  core.check_alignment(argument, tensor);
  next_tile_ = 0;
  return {tensor, transposed};
}

void Matmul::set_a(Core& core, const Tensor& tensor, bool transposed) {
  issue(core, "set_tensor_a");
  a_ = input(core, "a", types_.a, tensor, transposed);
}

void Matmul::set_b(Core& core, const Tensor& tensor, bool transposed) {
  issue(core, "set_tensor_b");
  b_ = input(core, "b", types_.b, tensor, transposed);
}

void Matmul::set_bias(Core& core, const std::optional<Tensor>& tensor) {
  issue(core, "set_bias");
  if (tensor) {
    if (tiling_->is_bias == 0) core.refuse({"tiling.is_bias must be 1: call enable_bias(True)"});
    core.require_type("bias", *tensor, {types_.bias.value_or(types_.accumulator())});
    core.check_alignment("bias", *tensor);
  }
  bias_ = tensor;
}

void Matmul::set_quant_vector(Core& core, const Tensor& tensor) {
  issue(core, "set_quant_vector");
  core.require_type("the tensor", tensor, {Element::kInt64, Element::kUInt64});
  quant_vector_ = tensor;
  quant_scalar_.reset();
}

void Matmul::set_quant_scalar(std::uint64_t word) {
  quant_scalar_ = word;
  quant_vector_.reset();
}

Matmul::Tile Matmul::tile_at(std::int64_t row, std::int64_t column, std::int64_t rows,
                             std::int64_t columns) const {
  return {row, column, smaller(rows, tiling_->single_core_m - row),
          smaller(columns, tiling_->single_core_n - column)};
}

Bytes Matmul::multiply(Core& core, const Tile& tile) const {
  if (!a_ || !b_) core.refuse({"set_tensor_a and set_tensor_b must come first"});
  const DType dtype = kernel_dtype(types_.a.element);
  const std::int64_t fractal_columns = kBlockBytes / size_of(types_.a.element);
  const auto load = [&](const char* argument, const MatrixType& type, const Input& from,
                        std::int64_t rows, std::int64_t columns, const Tile& part) {
    if (!from.transposed) {
      return Layout(type, rows, columns, fractal_columns).read(core, argument, from.tensor, part);
    }
    return Layout(type, columns, rows, fractal_columns)
        .read(core, argument, from.tensor, {part.column, part.row, part.columns, part.rows});
  };
  const auto view = [&](const Bytes& data, const Input& from, std::int64_t rows,
                        std::int64_t columns) {
    return from.transposed ? Matrix{data.data(), dtype, columns, rows}.transposed()
                           : Matrix{data.data(), dtype, rows, columns};
  };
  const Tiling& whole = *tiling_;
  const std::int64_t k = whole.single_core_k;
  const Bytes a = load("a", types_.a, *a_, whole.m, whole.k_a, {tile.row, 0, tile.rows, k});
  const Bytes b = load("b", types_.b, *b_, whole.k_b, whole.n, {0, tile.column, k, tile.columns});

  Epilogue epilogue;
  Bytes bias;
  if (bias_) {
    bias = core.read("bias", *bias_, elements(*bias_, tile.column, tile.columns));
    (is_float(bias_->type) ? epilogue.bias : epilogue.integer_bias) = {bias.data(),
                                                                       kernel_dtype(bias_->type)};
  }
  const Element sum_type = types_.accumulator();
  Bytes sums(tile.rows * tile.columns * size_of(sum_type));
  matmul(view(a, *a_, tile.rows, k), view(b, *b_, k, tile.columns),
         {sums.data(), kernel_dtype(sum_type), tile.rows, tile.columns}, epilogue,
         core.launch().context());
  return sums;
}

Bytes Matmul::finish(Core& core, const Tile& tile, const Bytes& sums) const {
  const Element from = types_.accumulator();
  const Element to = types_.c.element;
  const bool has_scale = quant_vector_ || quant_scalar_;
  const bool needs_scale = to == Element::kInt8 || (from == Element::kInt32 && to != from);
  if (has_scale != needs_scale) {
    core.refuse({"a product of ", name(types_.a.element), " into ", name(to),
                 needs_scale ? " needs" : " takes no", " set_quant_vector or set_quant_scalar"});
  }
  if (!has_scale) return convert(sums, from, to, Rounding::kNone);

  const Integers words =
      quant_scalar_ ? Integers(tile.columns, static_cast<std::int64_t>(*quant_scalar_))
                    : to_integers(core.read("the quant vector", *quant_vector_,
                                            elements(*quant_vector_, tile.column, tile.columns)),
                                  Element::kUInt64);
  Floats values = to_floats(sums, from);
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      float& value = values[row * tile.columns + column];
      value *= quant_param_scale(words[column]);
      if (to != Element::kInt8) continue;
      // The scaled sum is a 9-bit integer by the time that it meets the offset.
      value = std::fmin(std::fmax(std::rint(value), -256.0F), 255.0F) +
              quant_param_offset(words[column]);
    }
  }
  return from_floats(values, to);
}

Matmul::Layout Matmul::output_layout(Core& core, const Tensor& dst, Atomic atomic) const {
  core.require_type("c", dst, {types_.c.element});
  core.check_alignment("c", dst);
  const Tiling& whole = *tiling_;
  if (dst.is_global()) {
    return {types_.c, whole.m, c_columns_ > 0 ? c_columns_ : whole.n, kFractalRows};
  }
  if (atomic != Atomic::kNone) core.refuse({"en_atomic needs c in global memory"});
  return {types_.c, whole.single_core_m, whole.single_core_n, kFractalRows};
}

bool Matmul::iterate(Core& core, bool accumulate) {
  issue(core, "iterate");
  const Tiling& tiling = *tiling_;
  const std::int64_t down = ceil_div(tiling.single_core_m, tiling.base_m);
  const std::int64_t across = ceil_div(tiling.single_core_n, tiling.base_n);
  if (next_tile_ >= down * across) return false;
  const bool m_first = tiling.iterate_order == 0;
  const Tile tile = tile_at((m_first ? next_tile_ % down : next_tile_ / across) * tiling.base_m,
                            (m_first ? next_tile_ / down : next_tile_ % across) * tiling.base_n,
                            tiling.base_m, tiling.base_n);
  if (accumulate && (!tile_ || tile_->rows != tile.rows || tile_->columns != tile.columns)) {
    core.refuse({"en_partial_sum needs the sums of an earlier tile of the same shape"});
  }
  Bytes sums = multiply(core, tile);
  sums_ =
      accumulate ? compute(Operation::kAdd, types_.accumulator(), sums_, sums) : std::move(sums);
  tile_ = tile;
  ++next_tile_;
  return true;
}

void Matmul::get_c(Core& core, const Tensor& dst, Atomic atomic, bool sequential) {
  issue(core, "get_tensor_c");
  if (!tile_) core.refuse({"iterate must come first"});
  const Layout layout = output_layout(core, dst, atomic);
  Bytes values = finish(core, *tile_, sums_);
  if (!sequential) return layout.write(core, dst, *tile_, std::move(values), atomic);
  Layout(types_.c, tile_->rows, tile_->columns, kFractalRows)
      .write(core, dst, {0, 0, tile_->rows, tile_->columns}, std::move(values), atomic);
}

void Matmul::iterate_all(Core& core, const Tensor& dst, Atomic atomic) {
  issue(core, "iterate_all");
  const Layout layout = output_layout(core, dst, atomic);
  const std::int64_t rows = tiling_->single_core_m;
  const std::int64_t columns = tiling_->single_core_n;
  core.require_reach("c", dst, Footprint(rows * columns * size_of(dst.type)));
  for (std::int64_t row = 0; row < rows; row += kChunk) {
    for (std::int64_t column = 0; column < columns; column += kChunk) {
      const Tile tile = tile_at(row, column, kChunk, kChunk);
      layout.write(core, dst, tile, finish(core, tile, multiply(core, tile)), atomic);
    }
  }
}

void Matmul::end() {
  next_tile_ = 0;
  tile_.reset();
}

}  // namespace foothill::aicore
