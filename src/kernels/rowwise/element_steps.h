// The vectorised steps of activations, rotary embedding and row mixing. Each works on runs of one
// float type, and computes in float32. An output may be an input.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

enum class ActivationKind : std::uint8_t { kRelu, kSilu, kFastGelu, kGeluErf, kGeluTanh };

/// `x * cos + rotated(x) * sin`, where rotating makes `(-b, a)` of each pair `(a, b)`.
struct RotaryRow {
  const void* x;
  const void* cos;
  const void* sin;
  void* out;
};

struct WeightedRow {
  const void* data;
  float weight;
};

struct ElementTable {
  void (*activate)(ActivationKind kind, DType dtype, const void* x, void* out, std::int64_t count);
  /// `dy` times the slope at `x`, for the three GELUs.
  void (*differentiate)(ActivationKind kind, DType dtype, const void* x, const void* dy, void* dx,
                        std::int64_t count);
  /// `silu(gate) * up`.
  void (*swiglu)(DType dtype, const void* gate, const void* up, void* out, std::int64_t count);
  void (*swiglu_backward)(DType dtype, const void* gate, const void* up, const void* dy,
                          void* dgate, void* dup, std::int64_t count);
  /// Each block of `2 * span` elements pairs its first half with its second.
  void (*rotate)(DType dtype, const RotaryRow& row, std::int64_t span, std::int64_t count);
  /// The sum of `row_count` weighted rows, in their order.
  void (*mix)(DType dtype, const WeightedRow* rows, std::int64_t row_count, void* out,
              std::int64_t count);
};

}  // namespace foothill
