#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// The high halves of the lanes of `a`, and then of `b`.
FOOTHILL_INLINE Words high_halves(Words a, Words b) {
#if FOOTHILL_VECTOR_BYTES == 32
  const Native packed = _mm256_packus_epi32(as<Native>(a >> 16), as<Native>(b >> 16));
  return as<Words>(_mm256_permute4x64_epi64(packed, 0b11'01'10'00));
#else
  struct OddRule {
    static constexpr int source(int lane) { return 2 * lane + 1; }
  };
  return shuffle<std::uint16_t, OddRule>(a, b);
#endif
}

template <bool kIsExact>
void store_row(const float* in, std::uint16_t* out, std::int64_t length) {
  const auto word_at = [=](std::int64_t i) {
    const auto x = load<Floats>(in + i);
    const auto word = as<Words>(x);
    return kIsExact ? word : (word + 0x7FFF + (word >> 16 & 1)) | as<Words>(is_nan(x));
  };
  std::int64_t done = 0;
#pragma GCC unroll 2
  for (; done + 2 * kLanes <= length; done += 2 * kLanes) {
    store(out + done, high_halves(word_at(done), word_at(done + kLanes)));
  }
  for_each_vector(length - done, [=](std::int64_t i, auto count) {
    const Floats x = load_floats<DType::kFloat32>(in + done, i, count);
    store_floats<DType::kBFloat16>(out + done, i, count, x);
  });
}

void store_bfloat16(const float* strip, bool exact, const MutableMatrix& target) {
  for (std::int64_t row = 0; row < target.rows; ++row) {
    auto* out = static_cast<std::uint16_t*>(target.data) + row * target.row_stride;
    (exact ? store_row<true> : store_row<false>)(strip + row * target.columns, out, target.columns);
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

void install_sink_steps(KernelTable& table) { table.sink = {store_bfloat16, add_rows}; }

}  // namespace foothill::FOOTHILL_TARGET
