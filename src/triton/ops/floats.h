// Conversions between the float types, which all go through float32 or float64.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"
#include "triton/types.h"

namespace foothill {
struct KernelTable;
}

namespace foothill::triton {

/// The kernel library's name for int8, float16, bfloat16 or float32.
DType kernel_dtype(Element element);

void to_float32(const KernelTable& table, const void* in, Element from, float* out,
                std::int64_t count);
/// Rounds to even. float8 saturates, as Triton defines.
void from_float32(const KernelTable& table, const float* in, void* out, Element to,
                  std::int64_t count);

/// One element, as `Value::base` holds it, from a number and back.
std::int64_t float_bits(double value, Element element);
double float_value(std::int64_t bits, Element element);

}  // namespace foothill::triton
