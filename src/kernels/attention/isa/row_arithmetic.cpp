#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

constexpr DType kFloat = DType::kFloat32;

void add_scaled(float* sums, float factor, const void* in, DType dtype, float in_factor,
                std::int64_t length) {
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const Floats added = load_floats<kType>(in, i, count) * in_factor;
      store_floats<kFloat>(sums, i, count,
                           multiply_add(load_floats<kFloat>(sums, i, count), splat(factor), added));
    });
  });
}

void store_scaled(const float* in, float factor, void* out, DType dtype, std::int64_t length) {
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      store_floats<kType>(out, i, count, load_floats<kFloat>(in, i, count) * factor);
    });
  });
}

void dequantize(const void* in, DType dtype, const float* offset, const float* scale,
                bool per_element, float* out, std::int64_t length) {
  with_constant<DType::kInt8, DType::kInt4>(dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const auto read = [&](const float* array) {
        return per_element ? load_floats<kFloat>(array, i, count) : splat(*array);
      };
      Floats value = load_floats<kType>(in, i, count);
      if (offset != nullptr) value += read(offset);
      store_floats<kFloat>(out, i, count, scale != nullptr ? value * read(scale) : value);
    });
  });
}

float dot(const void* a, DType a_type, const void* b, DType b_type, std::int64_t length) {
  Floats sum{};
  with_float_type(a_type, [&]<DType kA> {
    with_float_type(b_type, [&]<DType kB> {
      for_each_vector(length, [&](std::int64_t i, auto count) {
        sum = multiply_add(load_floats<kA>(a, i, count), load_floats<kB>(b, i, count), sum);
      });
    });
  });
  return reduce(sum, kAdd);
}

void transpose_floats(const float* in, std::int64_t in_stride, std::int64_t rows,
                      std::int64_t columns, float* out, std::int64_t out_stride) {
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    for (std::int64_t row = 0; row < rows; row += kLanes) {
      Words square[kLanes];
      FOOTHILL_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(in + (row + i) * in_stride + column);
      transpose(square);
      FOOTHILL_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out + (column + i) * out_stride + row, square[i]);
    }
  }
}

}  // namespace

void install_row_arithmetic(KernelTable& table) {
  table.attention.add_scaled = add_scaled;
  table.attention.store_scaled = store_scaled;
  table.attention.dequantize = dequantize;
  table.attention.dot = dot;
  table.attention.transpose = transpose_floats;
}

}  // namespace foothill::FOOTHILL_TARGET
