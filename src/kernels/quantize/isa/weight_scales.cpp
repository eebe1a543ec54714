// Reading the factors of weights, and applying them for the GEMM.

#include "kernels/quantize/isa/codec.h"
#include "kernels/quantize/isa/rounding.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// Nibbles that share their factors have only sixteen results, so those are looked up. Returns how
/// many it did. `dequantized` gives the results of a vector of values, before their last rounding.
template <DType kOut, class Dequantized>
FOOTHILL_INLINE std::int64_t look_up_nibbles([[maybe_unused]] const std::byte* in,
                                             [[maybe_unused]] std::int64_t count,
                                             [[maybe_unused]] std::byte* out,
                                             [[maybe_unused]] const Dequantized& dequantized) {
  std::int64_t i = 0;
#if FOOTHILL_VECTOR_BYTES == 64
  HalfLanes results;
  store_floats<kOut>(&results, dequantized(low_nibbles_to_floats(as<Words>(lane_indices()))));
  // The permutation reads five bits of an index, so the fifth must make no difference.
  const Native table = _mm512_broadcast_i64x4(as<__m256i>(results));
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const auto pairs = as<Words>(_mm512_cvtepu8_epi32(load<__m128i>(in + i / 2)));
    store(out + bytes(kOut, i), _mm512_permutexvar_epi16(as<Native>(pairs | pairs << 12), table));
  }
#endif
  return i;
}

/// `values` and `out` have contiguous rows. With kByRow each row has one offset and one scale.
template <DType kIn, DType kOut, bool kByRow>
void dequantize_rows(const Matrix& values, const float* offsets, const float* scales,
                     const MutableMatrix& out) {
  const auto* in = static_cast<const std::byte*>(values.data);
  auto* target = static_cast<std::byte*>(out.data);
  const std::int64_t in_stride = bytes(kIn, values.row_stride);
  const std::int64_t out_stride = bytes(kOut, out.row_stride);
  const std::int64_t rows = values.rows;
  const std::int64_t columns = values.columns;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t i = 0; i < bytes(kIn, columns); i += kLineBytes) {
      prefetch<2>(in, 8 * in_stride + i);
    }
    // Read once, because a store of bytes might change them for all that the compiler knows.
    const Floats row_offset = kByRow && offsets != nullptr ? splat(offsets[row]) : Floats{};
    const Floats row_scale = kByRow ? splat(scales[row]) : Floats{};
    const auto dequantized = [=](Floats value, std::int64_t i, auto count) {
      const auto read = [=](const float* array, Floats shared) {
        return kByRow ? shared : load_floats<DType::kFloat32>(array, i, count);
      };
      if (offsets != nullptr) value = rounded_to<kOut>(value + read(offsets, row_offset));
      return value * read(scales, row_scale);
    };
    std::int64_t done = 0;
    if constexpr (kByRow && kIn == DType::kInt4) {
      done = look_up_nibbles<kOut>(in, columns, target,
                                   [=](Floats all) { return dequantized(all, 0, AllLanes{}); });
    }
    for_each_vector(columns - done, [=](std::int64_t i, auto count) {
      i += done;
      store_floats<kOut>(target, i, count, dequantized(load_floats<kIn>(in, i, count), i, count));
    });
    in += in_stride;
    target += out_stride;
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

bool are_small_integers(const float* values, std::int64_t length) {
  Ints others{};
  for_each_vector(length, [&](std::int64_t i, auto count) {
    const Floats x = load_floats<DType::kFloat32>(values, i, count);
    others -= to_floats(saturate(x, -128, 128)) != x;
  });
  return reduce(others, kAdd) == 0;
}

void decode_exponents(const std::byte* in, std::int64_t stride, std::int64_t length, float* out) {
  for_each_vector(length, [=](std::int64_t i, auto count) {
    Ints codes{};
    if (stride == 1) {
      codes = load_codes<8>(in, i, count);
    } else if (stride == 2 && i + kLanes < length) {
      codes = as<Ints>(widen(load<HalfLanes>(in + 2 * i)) << 24) >> 24;
    } else {
      FOOTHILL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < count) codes[lane] = load<std::int8_t>(in + (i + lane) * stride);
      }
    }
    store_floats<DType::kFloat32>(out, i, count, decode_lanes<Code::kE8M0>(codes));
  });
}

}  // namespace

void install_weight_scales(KernelTable& table) {
  table.weights.are_small_integers = are_small_integers;
  table.weights.decode_exponents = decode_exponents;
  table.weights.dequantize = dequantize;
}

}  // namespace foothill::FOOTHILL_TARGET
