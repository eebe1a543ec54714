// Loads and stores for the rows of an image, which are often shorter than a few vectors.

#pragma once

#include "kernels/convolution/steps.h"
#include "kernels/simd/elements.h"

namespace foothill::FOOTHILL_TARGET {

template <DType kType>
[[gnu::noinline]] Floats load_last(const void* data, std::int64_t index, int count) {
  return load_floats<kType>(data, index, count);
}

/// A whole vector from `index` on, whatever rows it spans.
template <DType kType>
FOOTHILL_INLINE Floats load_from(const Elements& source, std::int64_t index) {
  if (index <= source.size - kLanes) [[likely]]
    return load_floats<kType>(static_cast<const std::byte*>(source.data) +
                              index * (bits(kType) / 8));
  if (index >= source.size) return Floats{};
  return load_last<kType>(source.data, index, static_cast<int>(source.size - index));
}

/// Stores up to `count` lanes, with no call of memcpy.
template <DType kType>
FOOTHILL_INLINE void store_up_to(void* data, std::int64_t index, std::int64_t count, Floats x) {
  constexpr int kSize = bits(kType) / 8;
  std::byte* address = static_cast<std::byte*>(data) + index * kSize;
  if (count >= kLanes) return store_floats<kType>(address, x);
  std::byte whole[kVectorBytes];
  store_floats<kType>(whole, x);
  int done = 0;
  FOOTHILL_UNROLL
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    std::memcpy(address + done, whole + done, piece * kSize);
    done += piece * kSize;
  }
}

}  // namespace foothill::FOOTHILL_TARGET
