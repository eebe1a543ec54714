#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;

template <DType kType>
constexpr std::int64_t kSize = bits(kType) / 8;

/// As for_each_vector, but a ragged end overlaps the vector before it, which is cheaper.
template <class Body>
[[gnu::flatten]] FOOTHILL_INLINE void cover(std::int64_t length, const Body& body) {
  if (length < kLanes) return body(0, static_cast<int>(length));
  std::int64_t i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
    FOOTHILL_UNROLL
    for (int j = 0; j < 4; ++j) body(i + j * kLanes, AllLanes{});
  }
  for (; i + kLanes <= length; i += kLanes) body(i, AllLanes{});
  if (i < length) body(length - kLanes, AllLanes{});
}

/// Rows that follow one another are one long row.
template <class View>
FOOTHILL_INLINE View flattened(View view) {
  if (view.columns == 1) return {view.data, view.dtype, 1, view.rows, 0, view.row_stride};
  if (view.row_stride != view.columns * view.column_stride) return view;
  return {view.data, view.dtype, 1, view.rows * view.columns, 0, view.column_stride};
}

template <DType kType>
FOOTHILL_INLINE Floats gather(const std::byte* first, std::int64_t stride, int count) {
  std::byte dense[kVectorBytes] = {};
  for (int lane = 0; lane < count; ++lane) {
    std::memcpy(dense + lane * kSize<kType>, first + lane * stride * kSize<kType>, kSize<kType>);
  }
  return load_floats<kType>(dense);
}

/// For a column-major source of at least kLanes rows and columns.
template <DType kType>
void load_transposed(const Matrix& source, float* strip) {
  const auto* data = static_cast<const std::byte*>(source.data);
  const std::int64_t rows = source.rows;
  const std::int64_t columns = source.columns;
  const std::int64_t step = source.column_stride * kSize<kType>;
  const auto within = [](std::int64_t at, std::int64_t end) {
    return at + kLanes <= end ? at : end - kLanes;
  };
  for (std::int64_t j = 0; j < columns; j += kLanes) {
    for (std::int64_t i = 0; i < rows; i += kLanes) {
      const std::int64_t row = within(i, rows);
      const std::int64_t column = within(j, columns);
      Words square[kLanes];
      FOOTHILL_UNROLL
      for (int k = 0; k < kLanes; ++k) {
        square[k] = as<Words>(load_floats<kType>(data + (column + k) * step + row * kSize<kType>));
      }
      transpose(square);
      FOOTHILL_UNROLL
      for (int k = 0; k < kLanes; ++k) store(strip + (row + k) * columns + column, square[k]);
    }
  }
}

template <DType kType>
void load_as(const Matrix& source, float* strip) {
  if (source.column_stride > 1 && source.row_stride == 1 && source.rows >= kLanes &&
      source.columns >= kLanes) {
    return load_transposed<kType>(source, strip);
  }
  const auto [data, dtype, rows, columns, row_stride, stride] = flattened(source);
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto* in = static_cast<const std::byte*>(data) + row * row_stride * kSize<kType>;
    float* out = strip + row * columns;
    if (stride == 1 && columns >= kLanes) {
      cover(columns, [=](std::int64_t i, auto count) {
        store_floats<kFloat32>(out, i, count, load_floats<kType>(in, i, count));
      });
    } else if (stride == 0) {
      const Floats same = splat(gather<kType>(in, 0, 1)[0]);
      cover(columns, [=](std::int64_t i, auto n) { store_floats<kFloat32>(out, i, n, same); });
    } else {
      cover(columns, [=, step = stride](std::int64_t i, auto count) {
        const Floats values = gather<kType>(in + i * step * kSize<kType>, step, count);
        store_floats<kFloat32>(out, i, count, values);
      });
    }
  }
}

template <DType kType>
void store_as(const float* strip, const MutableMatrix& target) {
  MutableMatrix flat = flattened(target);
  if (flat.column_stride != 1) flat = target;
  for (std::int64_t row = 0; row < flat.rows; ++row) {
    const float* in = strip + row * flat.columns;
    auto* out = static_cast<std::byte*>(flat.data) + row * flat.row_stride * kSize<kType>;
    cover(flat.columns, [=](std::int64_t i, auto count) {
      store_floats<kType>(out, i, count, load_floats<kFloat32>(in, i, count));
    });
  }
}

void load_block(const Matrix& source, float* strip) {
  if (source.rows == 0 || source.columns == 0) return;
  with_constant<kInt8, kFloat16, kBFloat16, kFloat32>(
      source.dtype, [&]<DType kType> { load_as<kType>(source, strip); });
}

void store_block(const float* strip, const MutableMatrix& target) {
  if (target.rows == 0 || target.columns == 0) return;
  with_constant<kInt8, kFloat16, kBFloat16, kFloat32>(
      target.dtype, [&]<DType kType> { store_as<kType>(strip, target); });
}

/// What a row writes past its end, the next one overwrites.
void expand(const float* values, std::int64_t rows, std::int64_t columns, float* strip) {
  static_assert(kLanes <= kStripPadding);
  for (std::int64_t row = 0; row < rows; ++row) {
    const Floats same = splat(values[row]);
    for (std::int64_t i = 0; i < columns; i += kLanes) store(strip + row * columns + i, same);
  }
}

void add_rows(const float* strip, std::int64_t rows, std::int64_t columns, double* sums) {
  constexpr int kHalf = kLanes / 2;
  using Doubles = Vec<double>;
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* in = strip + row * columns;
    std::int64_t i = 0;
    for (; i + kHalf <= columns; i += kHalf) {
      const Doubles wide = __builtin_convertvector(load<Vec<float, kHalf>>(in + i), Doubles);
      store(sums + i, load<Doubles>(sums + i) + wide);
    }
    for (; i < columns; ++i) sums[i] += in[i];
  }
}

}  // namespace

void install_transfer_steps(KernelTable& table) {
  table.transfer = {load_block, store_block, expand, add_rows};
}

}  // namespace foothill::FOOTHILL_TARGET
