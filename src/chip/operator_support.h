// Which of PyTorch's own operators a chip runs, and in which dtypes.

#pragma once

#include <cstdint>
#include <string_view>

#include "chip/chip.h"

namespace foothill {

/// What a chip lacks for one operator, as bits.
enum Lack : std::uint8_t {
  kNoKernel = 1,  ///< In any dtype: the operator falls back to the host.
  kFloat64 = 2,
  kComplex64 = 4,
  kComplex128 = 8,
  kCommonIntegers = 16,  ///< uint8, int8 and int32.
  kOtherIntegers = 32,   ///< bool, int16 and int64.
};

/// The Lack bits of an ATen operator, named as in "scatter_" and "reduce". 0 if none is known.
std::uint8_t lacks_of(std::string_view name, std::string_view overload, Generation generation);

}  // namespace foothill
