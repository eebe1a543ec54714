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

template <bool kIntegerSums, DType kOut>
[[gnu::flatten]] void finish(const Output& output, const Sums& sums) {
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
