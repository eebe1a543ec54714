#include "kernels/simd/accumulate.h"
#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;

/// A bit for each lane in which a comparison held.
FOOTHILL_INLINE std::uint64_t lane_bits(Ints mask) {
#if FOOTHILL_VECTOR_BYTES == 64
  return _mm512_movepi32_mask(as<Native>(mask));
#elif FOOTHILL_VECTOR_BYTES == 32
  return _mm256_movemask_ps(as<Floats>(mask));
#else
  return reduce(mask & (1 << lane_indices()), [](Ints a, Ints b) { return a | b; });
#endif
}

void group_maxima(const float* x, std::int64_t length, std::int64_t groups, float* out) {
  const Floats lowest = splat(-__builtin_inff());
  for (std::int64_t i = 0; i < groups; i += kLanes) store(out + i, lowest);
  // Taking several rounds at once keeps the maxima in registers.
  std::int64_t done = 0;
  for (; done + 4 * groups <= length; done += 4 * groups) {
    for (std::int64_t i = 0; i < groups; i += kLanes) {
      Floats best = lowest;
      FOOTHILL_UNROLL
      for (int j = 0; j < 4; ++j) best = max(load<Floats>(x + done + j * groups + i), best);
      store(out + i, max(best, load<Floats>(out + i)));
    }
  }
  for (; done < length; done += groups) {
    for_each_vector(
        length - done < groups ? length - done : groups, [=](std::int64_t i, auto count) {
          const Floats value = load_floats<kFloat32>(x, done + i, count);
          store(out + i, max(lane_indices() < int{count} ? value : lowest, load<Floats>(out + i)));
        });
  }
}

std::int64_t select_from(const float* x, std::int64_t length, float threshold, std::int32_t* out) {
  constexpr int kWord = 64;
  std::int64_t found = 0;
  const auto list = [&](std::int64_t first, std::uint64_t passed) {
    for (; passed != 0; passed &= passed - 1) {
      out[found++] = static_cast<std::int32_t>(first + __builtin_ctzll(passed));
    }
  };
  std::int64_t done = 0;
  for (; done + kWord <= length; done += kWord) {
    std::uint64_t below = 0;
    FOOTHILL_UNROLL
    for (int i = 0; i < kWord; i += kLanes) {
      below |= lane_bits(load<Floats>(x + done + i) < threshold) << i;
    }
    list(done, ~below);
  }
  std::uint64_t below = ~std::uint64_t{0} << (length - done);
  for_each_vector(length - done, [&](std::int64_t i, auto count) {
    below |= lane_bits(load_floats<kFloat32>(x, done + i, count) < threshold) << i;
  });
  list(done, ~below);
  return found;
}

/// Both zeros have one key, and so have all NaN.
FOOTHILL_INLINE Ints keys_of(Floats x) {
  const Ints size = as<Ints>(abs(x));
  return is_nan(x) ? splat(INT32_MAX) : x < 0.0F ? -size : size;
}

void to_keys(const float* x, std::int64_t length, std::int32_t* out) {
  for_each_vector(length, [=](std::int64_t i, auto count) {
    const Ints keys = keys_of(load_floats<kFloat32>(x, i, count));
    store_floats<kFloat32>(out, i, count, as<Floats>(keys));
  });
}

/// A value's place is the number of those before it. Counting them takes no branch.
void order(const float* x, std::int64_t length, std::int32_t* out) {
  std::int32_t keys[kMaxOrdered];
  std::int32_t places[kMaxOrdered];
  for_each_vector(length, [&](std::int64_t i, auto count) {
    store(keys + i, keys_of(load_floats<kFloat32>(x, i, count)));
  });
  for (int i = 0; i < length; i += kLanes) {
    const auto mine = load<Ints>(keys + i);
    const Ints positions = lane_indices() + i;
    Ints other = {};
    Ints place = {};
    for (int j = 0; j < length; ++j, other += 1) place -= keys[j] > mine + (other < positions);
    store(places + i, place);
  }
  for (int i = 0; i < length; ++i) out[places[i]] = i;
}

double sum_below(const float* x, std::int64_t length, float threshold) {
  return accumulate(length, [=](std::int64_t i, auto count, Floats sum) {
    const Floats value = load_floats<kFloat32>(x, i, count);
    return sum + (value < threshold ? value : Floats{});
  });
}

void fill(DType dtype, float value, std::int64_t length, void* out) {
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector<4>(length, [=](std::int64_t i, auto count) {
      store_floats<kType>(out, i, count, splat(value));
    });
  });
}

}  // namespace

void install_ranking_steps(KernelTable& table) {
  table.ranking = {group_maxima, select_from, to_keys, order, sum_below, fill};
}

}  // namespace foothill::FOOTHILL_TARGET
