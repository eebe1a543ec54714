#include "kernels/simd/accumulate.h"
#include "kernels/simd/elementary.h"
#include "kernels/simd/map.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

using enum DType;

/// exp() in fewer steps, except that it overflows from 71 on. A softmax's arguments are at most 0.
FOOTHILL_INLINE Floats exp_of_small(Floats x) {
  const auto [exponent, excess] = split_exp(min(splat(72.0F), x));
  // The power of two is raised so that it stays normal where the result does not.
  const Floats lowered = multiply_add(excess, splat(0x1p-24F), splat(0x1p-24F));
  const Ints vanishes = x < -104.0F;
  return (vanishes ? Floats{} : lowered) * (vanishes ? Floats{} : power_of_two(exponent + 24));
}

template <DType kType>
float highest_as(const void* x, std::int64_t length) {
  const Floats lowest = splat(-kInfinity);
  Floats best[4] = {lowest, lowest, lowest, lowest};
  std::int64_t done = 0;
  for (; done + 4 * kLanes <= length; done += 4 * kLanes) {
    FOOTHILL_UNROLL
    for (int j = 0; j < 4; ++j) {
      best[j] = max(load_floats<kType>(x, done + j * kLanes, AllLanes{}), best[j]);
    }
  }
  for_each_vector(length - done, [&](std::int64_t i, auto count) {
    const Floats value = load_floats<kType>(x, done + i, count);
    best[0] = max(lane_indices() < int{count} ? value : lowest, best[0]);
  });
  return reduce(max(max(best[0], best[1]), max(best[2], best[3])), kMax);
}

float highest(FloatRow x, std::int64_t length) {
  float best = 0;
  with_float_type(x.dtype, [&]<DType kType> { best = highest_as<kType>(x.data, length); });
  return best;
}

template <DType kType, bool kStores>
double exponentiate_as(const void* x, float shift, std::int64_t length, float* out,
                       const void* next) {
  return accumulate(length, [=](std::int64_t i, auto count, Floats sum) {
    prefetch<2>(next, i * (bits(kType) / 8));
    const Floats power = exp_of_small(load_floats<kType>(x, i, count) - shift);
    if constexpr (kStores) store_floats<kFloat32>(out, i, count, power);
    return sum + (lane_indices() < int{count} ? power : Floats{});
  });
}

double exponentiate(FloatRow x, float shift, std::int64_t length, float* out, const void* next) {
  double total = 0;
  with_float_type(x.dtype, [&]<DType kType> {
    const auto kernel =
        out != nullptr ? exponentiate_as<kType, true> : exponentiate_as<kType, false>;
    total = kernel(x.data, shift, length, out, next);
  });
  return total;
}

void sigmoid_row(FloatRow x, std::int64_t length, float* out) {
  with_float_type(x.dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const Floats power = exp(-load_floats<kType>(x.data, i, count));
      store_floats<kFloat32>(out, i, count, 1.0F / (1.0F + power));
    });
  });
}

template <DType kFrom, DType kTo>
void rescale_as(const void* x, Rescaling how, std::int64_t length, void* out) {
  const auto rescaled = [how](Floats value) {
    return multiply_add(value - how.shift, splat(how.scale), splat(how.offset));
  };
  if constexpr (kFrom == kTo) {
    map<kTo>(Inputs<1>{x}, Outputs<1>{out}, length,
             [=](const Floats* v) { return Values<1>{rescaled(v[0])}; });
  } else {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      store_floats<kTo>(out, i, count, rescaled(load_floats<kFrom>(x, i, count)));
    });
  }
}

void rescale(FloatRow x, Rescaling how, std::int64_t length, DType to, void* out) {
  with_float_type(x.dtype, [&]<DType kFrom> {
    with_float_type(to, [&]<DType kTo> { rescale_as<kFrom, kTo>(x.data, how, length, out); });
  });
}

template <DType kFrom, DType kTo>
void mask_as(const void* x, Masking how, std::int64_t length, void* out) {
  for_each_vector(length, [=](std::int64_t i, auto count) {
    const Ints shows = load_floats<kInt8>(how.mask, i, count) == 0.0F;
    const Floats value = load_floats<kFrom>(x, i, count) * how.scale;
    store_floats<kTo>(out, i, count, shows ? value : splat(how.fill));
  });
}

void mask_row(FloatRow x, Masking how, std::int64_t length, DType to, void* out) {
  with_float_type(x.dtype, [&]<DType kFrom> {
    with_float_type(to, [&]<DType kTo> { mask_as<kFrom, kTo>(x.data, how, length, out); });
  });
}

template <DType kLeft, DType kRight>
double dot_as(const void* x, const void* y, std::int64_t length) {
  return accumulate(length, [=](std::int64_t i, auto count, Floats sum) {
    return multiply_add(load_floats<kLeft>(x, i, count), load_floats<kRight>(y, i, count), sum);
  });
}

double dot_rows(FloatRow x, FloatRow y, std::int64_t length) {
  double total = 0;
  with_float_type(x.dtype, [&]<DType kType> {
    const auto kernel = y.dtype == kType ? dot_as<kType, kType> : dot_as<kType, kFloat32>;
    total = kernel(x.data, y.data, length);
  });
  return total;
}

void differentiate_softmax(FloatRow dy, const float* y, float dot, std::int64_t length,
                           float* out) {
  with_float_type(dy.dtype, [&]<DType kType> {
    for_each_vector(length, [=](std::int64_t i, auto count) {
      const Floats excess = load_floats<kType>(dy.data, i, count) - dot;
      store_floats<kFloat32>(out, i, count, excess * load_floats<kFloat32>(y, i, count));
    });
  });
}

}  // namespace

void install_softmax_steps(KernelTable& table) {
  table.softmax = {highest,  exponentiate, sigmoid_row,          rescale,
                   mask_row, dot_rows,     differentiate_softmax};
}

}  // namespace foothill::FOOTHILL_TARGET
