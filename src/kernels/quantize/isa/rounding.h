#pragma once

#include "kernels/simd/elements.h"

namespace foothill::FOOTHILL_TARGET {

/// To the nearest value of a 16-bit type, ties to even.
template <DType kType>
FOOTHILL_INLINE Floats rounded_to(Floats x) {
  if constexpr (kType == DType::kFloat16) {
    return from_float16(to_float16(x));
  } else {
    const auto word = as<Words>(x);
    return is_nan(x) ? x : as<Floats>((word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000);
  }
}

}  // namespace foothill::FOOTHILL_TARGET
