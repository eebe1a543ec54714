#include "kernels/quantize/isa/codec.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

constexpr DType kFloat = DType::kFloat32;

template <class Count>
FOOTHILL_INLINE Floats load_factors(Factors factors, std::int64_t index, Count count) {
  return factors.shared ? splat(*factors.data) : load_floats<kFloat>(factors.data, index, count);
}

/// From the bits of floats to integers in the same order, and back. Floats are compared in that
/// form because an integer maximum, unlike a float one, keeps NaN.
template <Extreme kExtreme>
FOOTHILL_INLINE Ints ordered(Ints x) {
  return kExtreme == Extreme::kMagnitude ? x & INT32_MAX : x ^ (x >> 31 & INT32_MAX);
}

template <Extreme kExtreme>
void measure_as(const float* in, std::int64_t length, std::int64_t block, float* extremes) {
  const auto winner = [](Ints a, Ints b) {
    return kExtreme == Extreme::kLowest ? (a < b ? a : b) : (a > b ? a : b);
  };
  const auto read = [](const float* array, std::int64_t i, auto count) {
    return ordered<kExtreme>(as<Ints>(load_floats<kFloat>(array, i, count)));
  };
  if (block == 1) {
    return for_each_vector(length, [&](std::int64_t i, auto count) {
      const Ints best = winner(read(in, i, count), read(extremes, i, count));
      store_floats<kFloat>(extremes, i, count, as<Floats>(ordered<kExtreme>(best)));
    });
  }
  for (std::int64_t first = 0; first < length; first += block, ++extremes) {
    Ints best = ordered<kExtreme>(splat(load<std::int32_t>(extremes)));
    for_each_vector<4>(length - first < block ? length - first : block,
                       [&](std::int64_t i, auto count) {
                         const Ints next = winner(best, read(in + first, i, count));
                         best = count == kLanes ? next : lane_indices() < int{count} ? next : best;
                       });
    store(extremes, ordered<kExtreme>(splat<std::int32_t>(reduce(best, winner)))[0]);
  }
}

void measure(const float* in, std::int64_t count, std::int64_t block, Extreme extreme,
             float* extremes) {
  with_constant<Extreme::kMagnitude, Extreme::kHighest, Extreme::kLowest>(
      extreme, [&]<Extreme kExtreme> { measure_as<kExtreme>(in, count, block, extremes); });
}

void broadcast(const float* values, std::int64_t stride, std::int64_t first, std::int64_t block,
               std::int64_t count, float* out) {
  static_assert(kLanes <= kBroadcastPadding);
  for (std::int64_t begin = 0, end = first; begin < count; begin = end, end += block) {
    const Floats value = splat(*values);
    for (std::int64_t i = begin; i < end && i < count; i += kLanes) store(out + i, value);
    values += stride;
  }
}

void rescale(const float* in, std::int64_t length, Factors offset, Factors scale, float* out) {
  // A loop for each case: with so little arithmetic, tests inside it would treble the time.
  const auto apply = [&](Factors factors, auto combine) {
    with_constant<false, true>(factors.shared, [&]<bool kShared> {
      for_each_vector(length, [=](std::int64_t i, auto count) {
        const Floats factor = load_factors({factors.data, kShared}, i, count);
        store_floats<kFloat>(out, i, count, combine(load_floats<kFloat>(in, i, count), factor));
      });
    });
    in = out;
  };
  if (offset.data) apply(offset, kAdd);
  if (scale.data) apply(scale, [](Floats a, Floats b) { return a * b; });
}

/// The commonest encoding, four vectors at a time. Returns how many elements it did.
std::int64_t divide_into_int8(const float* in, std::int64_t length, float scale, Prefetch ahead,
                              void* out) {
  std::int64_t i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
    Floats x[4];
    FOOTHILL_UNROLL
    for (int v = 0; v < 4; ++v) x[v] = load<Floats>(in + i + v * kLanes) / scale;
    FOOTHILL_UNROLL
    for (int line = 0; line < 4 * kLanes; line += 16) {
      prefetch<2>(ahead.data, (i + line) * ahead.element_bytes);
    }
    store(static_cast<std::byte*>(out) + i, saturate_to_int8(x));
  }
  return i;
}

template <Code kCode>
void encode_as(const float* in, std::int64_t length, Encoding encoding, void* out) {
  constexpr int kBits = traits(kCode).bits;
  if (kCode == Code::kInt8 && encoding.divide && encoding.scale.shared && !encoding.offset.data) {
    const std::int64_t done =
        divide_into_int8(in, length, *encoding.scale.data, encoding.ahead, out);
    in += done;
    length -= done;
    out = static_cast<std::byte*>(out) + done;
  }
  for_each_vector(length, [=](std::int64_t i, auto count) {
    Floats x = load_floats<kFloat>(in, i, count);
    if (encoding.scale.data) {
      const Floats scale = load_factors(encoding.scale, i, count);
      x = encoding.divide ? x / scale : x * scale;
    }
    if (encoding.offset.data) x += load_factors(encoding.offset, i, count);
    store_codes<kBits>(out, i, count, encode_lanes<kCode>(x, encoding.rounding));
  });
}

template <Code kCode>
void decode_as(const void* in, std::int64_t length, float* out) {
  constexpr int kBits = traits(kCode).bits;
  for_each_vector(length, [&](std::int64_t i, auto count) {
    store_floats<kFloat>(out, i, count, decode_lanes<kCode>(load_codes<kBits>(in, i, count)));
  });
}

/// Calls `function.operator()<code>()` for any code but E8M0.
template <class Function>
FOOTHILL_INLINE void with_element_code(Code code, const Function& function) {
  using enum Code;
  with_constant<kInt8, kInt4, kUInt8, kInt32, kE4M3, kE5M2, kHiFloat8, kE2M1, kE1M2>(code,
                                                                                     function);
}

void encode(const float* in, std::int64_t count, const Encoding& encoding, Code code, void* out) {
  with_element_code(code, [&]<Code kCode> { encode_as<kCode>(in, count, encoding, out); });
}

void decode(const void* in, Code code, std::int64_t count, float* out) {
  if (code == Code::kE8M0) return decode_as<Code::kE8M0>(in, count, out);
  with_element_code(code, [&]<Code kCode> { decode_as<kCode>(in, count, out); });
}

void accumulate(const std::int32_t* sums, std::int64_t length, GroupTerm term, float* totals) {
  for_each_vector(length, [=](std::int64_t i, auto count) {
    Ints sum = load_codes<32>(sums, i, count);
    if (term.excess) sum -= load_codes<32>(term.excess, i, count);
    Floats x = to_floats(sum);
    if (term.offset.data)
      x = multiply_add(splat(-term.row_sum), load_factors(term.offset, i, count), x);
    x *= load_factors(term.scale, i, count);
    const Floats total = load_floats<kFloat>(totals, i, count);
    store_floats<kFloat>(totals, i, count, multiply_add(x, splat(term.row_scale), total));
  });
}

}  // namespace

void install_quantize_steps(KernelTable& table) {
  table.quantize = {measure, broadcast, rescale, encode, decode, accumulate};
}

}  // namespace foothill::FOOTHILL_TARGET
