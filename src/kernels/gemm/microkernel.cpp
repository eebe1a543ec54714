#include "kernels/gemm/microkernel.h"

#include "support/integers.h"

namespace foothill {

Sums float_sums(float* data, std::int64_t stride, std::int64_t rows, std::int64_t columns) {
  return {reinterpret_cast<std::byte*>(data), stride * kWordBytes, rows, columns};
}

const GemmFamily& GemmTable::family(DType left, DType right) const {
  switch (right) {
    case DType::kInt8:
      return by_int8;
    case DType::kInt4:
      return left == DType::kInt4 ? int4_by_int4 : int8_by_int4;
    case DType::kFloat16:
      return float16;
    case DType::kBFloat16:
      return bfloat16;
    default:
      return float32;
  }
}

double product_cycles(const Microkernel& kernel, std::int64_t rows, std::int64_t depth,
                      std::int64_t columns) {
  const auto m = static_cast<double>(rows);
  const auto k = static_cast<double>(depth);
  const auto n = static_cast<double>(columns);
  return m * k * n / kernel.speed + (m * k + k * n) / 16 + m * n / 2;
}

std::int64_t left_stride(const Microkernel& kernel, std::int64_t depth) {
  return ceil_div(depth, kernel.line_depth) * kernel.planes * kernel.rows * kLineBytes;
}

std::int64_t right_stride(const Microkernel& kernel, std::int64_t depth) {
  return ceil_div(depth, kernel.line_depth) * kernel.planes * kSquareBytes;
}

std::int64_t left_bytes(const Microkernel& kernel, std::int64_t rows, std::int64_t depth) {
  return ceil_div(rows, kernel.rows) * left_stride(kernel, depth);
}

std::int64_t right_bytes(const Microkernel& kernel, std::int64_t depth, std::int64_t columns) {
  return round_up(columns, kColumnPadding) / kPanelColumns * right_stride(kernel, depth);
}

}  // namespace foothill
