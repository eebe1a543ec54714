// From sums that are still in L1 to the output.

#include "kernels/simd/elements.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// `sums + bias` as floats, even where that needs 33 bits.
FOOTHILL_INLINE Floats add_without_overflow(Words sums, Words bias) {
  const Words wrapped = sums + bias;
  const Ints overflowed = as<Ints>((sums ^ wrapped) & (bias ^ wrapped)) < 0;
  const Floats value = to_floats(as<Ints>(wrapped));
  return overflowed ? to_floats(as<Ints>(sums)) + to_floats(as<Ints>(bias)) : value;
}

/// The arrays of an Output are padded, so only the stores need care at a ragged end.
template <bool kIntegerSums, DType kOut>
void finish(const Output& output, const Sums& sums) {
  const auto from_first_column = [&](auto* array) { return array ? array + sums.column : array; };
  const std::int32_t* integer_bias = from_first_column(output.integer_bias);
  const float* column_scale = from_first_column(output.column_scale);
  const float* bias = from_first_column(output.bias);
  const bool has_gelu = output.activation != Activation::kNone;
  const GeluTail& tail = output.activation == Activation::kGeluTanh ? kTanhTail : kErfTail;
  const std::int64_t out_stride = output.matrix.row_stride * (bits(kOut) / 8);
  std::byte* out = static_cast<std::byte*>(output.matrix.data) + sums.row * out_stride +
                   sums.column * (bits(kOut) / 8);
  const std::byte* in = sums.data;

  for (std::int64_t row = sums.row; row < sums.row + sums.rows; ++row) {
    const Words excess = kIntegerSums ? as<Words>(splat(output.row_excess[row])) : Words{};
    const Floats row_scale = splat(output.row_scale ? output.row_scale[row] : 1.0F);
    for_each_vector(sums.columns, [&](std::int64_t i, auto count) {
      const Words sum = load<Words>(in + i * kWordBytes) - excess;
      if constexpr (kOut == DType::kInt32) {
        const Words total = integer_bias ? sum + load<Words>(integer_bias + i) : sum;
        store_floats<DType::kFloat32>(out, i, count, as<Floats>(total));  // Only moves the bits.
      } else {
        Floats value = !kIntegerSums  ? as<Floats>(sum)
                       : integer_bias ? add_without_overflow(sum, load<Words>(integer_bias + i))
                                      : to_floats(as<Ints>(sum));
        if (column_scale) value *= load<Floats>(column_scale + i);
        value = bias ? multiply_add(value, row_scale, load<Floats>(bias + i)) : value * row_scale;
        store_floats<kOut>(out, i, count, has_gelu ? gelu(value, tail) : value);
      }
    });
    in += sums.stride;
    out += out_stride;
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
