// The vectorised steps of activations, rotary embedding and row mixing. Each works on runs of one
// float type, and computes in float32. An output may be an input.

#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

enum class ActivationKind : std::uint8_t { kRelu, kSilu, kFastGelu, kGeluErf, kGeluTanh };

/// What passes through an activation, and what multiplies it.
struct GluRun {
  DType dtype;
  const void* gate;
  const void* linear;
};

/// `g * sigmoid(alpha * g) * (l + bias)`, where `g` is the gate up to `limit`, and `l` the linear
/// part within `limit` of 0.
struct Clipping {
  float limit, alpha, bias;
};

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
  /// `activation(gate) * linear`, for SiLU and the erf and tanh GELUs. The first factor goes to
  /// `activated`, unless that is null.
  void (*gate)(ActivationKind kind, GluRun in, void* out, void* activated, std::int64_t count);
  /// `activated` is that factor, or null to compute it again.
  void (*gate_backward)(ActivationKind kind, GluRun in, const void* activated, const void* dy,
                        void* dgate, void* dlinear, std::int64_t count);
  void (*gate_clipped)(Clipping how, const float* gate, const float* linear, float* out,
                       std::int64_t count);
  /// `z * sigmoid(scale * z)`.
  void (*swish)(const float* z, float scale, DType to, void* out, std::int64_t count);
  /// Overwrites `z` with its gradient.
  void (*swish_backward)(float* z, float scale, DType dtype, const void* dy, std::int64_t count);
  /// Moves the even elements of `2 * pairs` before the odd ones. `out` is not `x`.
  void (*deinterleave)(DType dtype, const void* x, void* out, std::int64_t pairs);
  /// Each block of `2 * span` elements pairs its first half with its second.
  void (*rotate)(DType dtype, const RotaryRow& row, std::int64_t span, std::int64_t count);
  /// The sum of `row_count` weighted rows, in their order.
  void (*mix)(DType dtype, const WeightedRow* rows, std::int64_t row_count, void* out,
              std::int64_t count);
};

}  // namespace foothill
