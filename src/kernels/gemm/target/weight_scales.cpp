#include "kernels/simd/elements.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

template <DType kType>
FOOTHILL_INLINE Floats rounded_to(Floats x) {
  std::byte element[kVectorBytes];
  store_floats<kType>(element, x);
  return load_floats<kType>(element);
}

/// `values` and `out` have contiguous rows. With kByRow each row has one offset and one scale.
template <DType kIn, DType kOut, bool kByRow>
void dequantize_rows(const Matrix& values, const float* offsets, const float* scales,
                     const MutableMatrix& out) {
  const auto* in = static_cast<const std::byte*>(values.data);
  auto* target = static_cast<std::byte*>(out.data);
  const std::int64_t in_stride = bytes(kIn, values.row_stride);
  for (std::int64_t row = 0; row < values.rows; ++row) {
    for_each_vector(values.columns, [=](std::int64_t i, auto count) {
      const auto read = [=](const float* array) {
        return kByRow ? splat(array[row]) : load_floats<DType::kFloat32>(array, i, count);
      };
      prefetch<2>(in, 8 * in_stride + (i * bits(kIn) >> 3));
      Floats value = load_floats<kIn>(in, i, count);
      if (offsets != nullptr) value = rounded_to<kOut>(value + read(offsets));
      store_floats<kOut>(target, i, count, value * read(scales));
    });
    in += in_stride;
    target += bytes(kOut, out.row_stride);
  }
}

void dequantize(const Matrix& values, const float* offsets, const float* scales,
                const MutableMatrix& out) {
  with_constant<DType::kInt8, DType::kInt4>(values.dtype, [&]<DType kIn> {
    with_constant<DType::kFloat16, DType::kBFloat16>(out.dtype, [&]<DType kOut> {
      if (values.column_stride == 1) {
        dequantize_rows<kIn, kOut, false>(values, offsets, scales, out);
      } else {
        dequantize_rows<kIn, kOut, true>(values.transposed(), offsets, scales, out.transposed());
      }
    });
  });
}

void add_group(const float* sums, const float* offsets, float left_sum, const float* scales,
               float* totals, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes) {
    auto sum = load<Floats>(sums + i);
    if (offsets != nullptr) sum = multiply_add(load<Floats>(offsets + i), splat(left_sum), sum);
    store(totals + i, multiply_add(sum, load<Floats>(scales + i), load<Floats>(totals + i)));
  }
}

}  // namespace

void install_weight_scales(KernelTable& table) {
  table.gemm.dequantize = dequantize;
  table.gemm.add_group = add_group;
}

}  // namespace foothill::FOOTHILL_TARGET
