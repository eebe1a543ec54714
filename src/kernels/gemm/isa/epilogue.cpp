// From sums that are still in L1 to the output.

#include "kernels/gemm/isa/encodings.h"
#include "kernels/simd/elements.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// `sums + bias` as floats, even where that needs 33 bits.
FOOTHILL_INLINE Floats add_without_overflow(Words sums, Words bias) {
  const Words wrapped = sums + bias;
  const Ints overflowed = as<Ints>((sums ^ wrapped) & (bias ^ wrapped)) < 0;
  const Floats value = to_floats(as<Ints>(wrapped));
  return overflowed ? to_floats(as<Ints>(sums)) + to_floats(as<Ints>(bias)) : value;
}

/// Enough independent work to fill the pipelines.
constexpr int kTogether = 4;
constexpr int kRunVectors = smaller(kColumnPadding / kLanes, kTogether);
constexpr int kRunColumns = kRunVectors * kLanes;

/// Two vectors of bfloat16 share the shuffles that narrow them.
template <DType kOut>
FOOTHILL_INLINE void store_two(std::byte* out, Floats first, Floats second) {
#if FOOTHILL_VECTOR_BYTES == 32
  if constexpr (kOut == DType::kBFloat16) {
    const auto rounded = [](Floats x) __attribute__((always_inline)) {
      const auto word = as<Words>(x);
      return as<Native>((word + 0x7FFF + (word >> 16 & 1)) >> 16);
    };
    if (_mm256_movemask_ps(_mm256_cmp_ps(first, second, _CMP_UNORD_Q)) == 0) [[likely]] {
      const Native parts = _mm256_packus_epi32(rounded(first), rounded(second));
      return store(out, _mm256_permute4x64_epi64(parts, 0b11'01'10'00));
    }
  }
#endif
  store_floats<kOut>(out, first);
  store_floats<kOut>(out + bytes(kOut, kLanes), second);
}

/// Finishes kRunColumns columns of kRows rows, from a place within `sums`. The sums and the arrays
/// of an Output are padded, so only the stores need care at a ragged end.
template <bool kIntegerSums, DType kOut, int kRows>
FOOTHILL_INLINE void finish_run(const Output& output, const Sums& sums, std::int64_t row,
                                std::int64_t column) {
  constexpr int kCount = kRows * kRunVectors;
  const auto for_each = [](const auto& body) __attribute__((always_inline)) {
    FOOTHILL_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, i / kRunVectors, i % kRunVectors * kLanes);
  };
  const std::byte* in = sums.data + row * sums.stride + column * kWordBytes;
  const std::int64_t top = sums.row + row;
  const std::int64_t left = sums.column + column;
  Floats x[kCount];

  for_each([&](int i, int r, int c) {
    auto sum = load<Words>(in + r * sums.stride + c * kWordBytes);
    if constexpr (kIntegerSums) sum -= as<Words>(splat(output.row_excess[top + r]));
    x[i] = as<Floats>(sum);
  });
  if (kIntegerSums && output.integer_bias != nullptr) {
    for_each([&](int i, int /*r*/, int c) {
      const auto bias = load<Words>(output.integer_bias + left + c);
      x[i] = kOut == DType::kInt32 ? as<Floats>(as<Words>(x[i]) + bias)
                                   : add_without_overflow(as<Words>(x[i]), bias);
    });
  } else if (kIntegerSums && kOut != DType::kInt32) {
    for_each([&](int i, int /*r*/, int /*c*/) { x[i] = to_floats(as<Ints>(x[i])); });
  }
  if (output.column_scale != nullptr) {
    for_each(
        [&](int i, int /*r*/, int c) { x[i] *= load<Floats>(output.column_scale + left + c); });
  }
  if (output.row_scale != nullptr) {
    for_each([&](int i, int r, int /*c*/) { x[i] *= output.row_scale[top + r]; });
  }
  if (output.bias != nullptr) {
    for_each([&](int i, int /*r*/, int c) { x[i] += load<Floats>(output.bias + left + c); });
  }
  constexpr int kSize = bits(kOut) / 8;
  if constexpr (is_float(kOut)) {
    if (output.addend.data != nullptr) {
      const std::int64_t stride = output.addend.row_stride * kSize;
      const Patch<kOut, kRows, kRunColumns> patch(
          static_cast<const std::byte*>(output.addend.data) + top * stride + left * kSize, stride,
          kRows, sums.columns - column);
      for_each([&](int i, int r, int c) {
        const Floats term = load_floats<kOut>(patch.data + r * patch.stride + c * kSize);
        x[i] = multiply_add(term, splat(output.addend_scale), x[i]);
      });
    }
  }
  if (kOut != DType::kInt32 && output.activation != Activation::kNone) {
    gelu(x, output.activation == Activation::kGeluTanh ? kTanhTail : kErfTail);
  }

  // For int32, x holds bits that are only to be moved.
  constexpr DType kStored = kOut == DType::kInt32 ? DType::kFloat32 : kOut;
  const std::int64_t stride = output.matrix.row_stride * kSize;
  std::byte* out = static_cast<std::byte*>(output.matrix.data) + top * stride + left * kSize;
  if (column + kRunColumns <= sums.columns) [[likely]] {
    for_each(
        [&](int i, int r, int c) { store_floats<kStored>(out + r * stride + c * kSize, x[i]); });
    return;
  }
  std::byte padded[kRows][kRunColumns * kSize];
  for_each([&](int i, int r, int c) { store_floats<kStored>(padded[r] + c * kSize, x[i]); });
  for (int r = 0; r < kRows; ++r)
    std::memcpy(out + r * stride, padded[r], (sums.columns - column) * kSize);
}

/// The commonest epilogue only rounds float sums, perhaps after an addend.
template <DType kOut, bool kAdds>
[[gnu::flatten]] void round_sums(const Output& output, const Sums sums) {
  constexpr int kSize = bits(kOut) / 8;
  const std::int64_t paired = round_down(sums.columns, 2 * kLanes);
  const Floats scale = splat(output.addend_scale);
  for (std::int64_t row = 0; row < sums.rows; ++row) {
    const auto corner = [&](const auto& matrix) {
      return ((sums.row + row) * matrix.row_stride + sums.column) * kSize;
    };
    const std::byte* in = sums.data + row * sums.stride;
    std::byte* out = static_cast<std::byte*>(output.matrix.data) + corner(output.matrix);
    const auto* addend = static_cast<const std::byte*>(output.addend.data);
    if constexpr (kAdds) addend += corner(output.addend);
    const auto value = [&](std::int64_t column, auto count) {
      const auto sum = load<Floats>(in + column * kWordBytes);
      return kAdds ? multiply_add(load_floats<kOut>(addend, column, count), scale, sum) : sum;
    };
    for (std::int64_t column = 0; column < paired; column += 2 * kLanes) {
      store_two<kOut>(out + column * kSize, value(column, AllLanes{}),
                      value(column + kLanes, AllLanes{}));
    }
    for_each_vector(sums.columns - paired, [&](std::int64_t index, auto count) {
      store_floats<kOut>(out, paired + index, count, value(paired + index, count));
    });
  }
}

template <bool kIntegerSums, DType kOut>
[[gnu::flatten]] void finish(const Output& output, const Sums& sums) {
  if constexpr (!kIntegerSums && is_float(kOut)) {
    if (output.column_scale == nullptr && output.row_scale == nullptr && output.bias == nullptr &&
        output.activation == Activation::kNone) {
      return output.addend.data != nullptr ? round_sums<kOut, true>(output, sums)
                                           : round_sums<kOut, false>(output, sums);
    }
  }
  constexpr int kRows = kTogether / kRunVectors;
  std::int64_t row = 0;
  for (; row + kRows <= sums.rows; row += kRows) {
    for (std::int64_t column = 0; column < sums.columns; column += kRunColumns) {
      finish_run<kIntegerSums, kOut, kRows>(output, sums, row, column);
    }
  }
  if (kRows == 1 || row == sums.rows) return;
  for (std::int64_t column = 0; column < sums.columns; column += kRunColumns) {
    finish_run<kIntegerSums, kOut, 1>(output, sums, row, column);
  }
}

Output::Finish choose_finish(bool integer_sums, DType out) {
  Output::Finish chosen = finish<true, DType::kInt32>;
  with_constant<DType::kInt8, DType::kFloat16, DType::kBFloat16, DType::kFloat32>(
      out, [&]<DType kOut> { chosen = integer_sums ? finish<true, kOut> : finish<false, kOut>; });
  return chosen;
}

}  // namespace

void install_epilogue(KernelTable& table) { table.gemm.choose_finish = choose_finish; }

}  // namespace foothill::FOOTHILL_TARGET
