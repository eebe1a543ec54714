// Layer norm, group norm and batch norm of dense arrays of one float type. Parameters and
// statistics are float32. No size may be 0.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// `gamma` and `beta` have a value for each column or channel, and the others for each set of
/// elements that is standardised together.
struct Standardization {
  const float* gamma;
  const float* beta;
  float* mean;
  float* rstd;
};

struct StandardGradients {
  const void* dy;
  void* dx;  ///< May be null.
  float* dgamma;
  float* dbeta;
};

/// Writes the statistics too.
void layer_norm(const Matrix& x, const Standardization& norm, double epsilon, void* out,
                const Context& context);
void layer_norm_backward(const Matrix& x, const Standardization& norm,
                         const StandardGradients& gradients, const Context& context);

/// `samples` x `channels` planes of `area` elements.
struct Planes {
  const void* data;
  DType dtype;
  std::int64_t samples;
  std::int64_t channels;
  std::int64_t area;
  /// Of each sample's channels, for a group norm. With 0, a set is a channel of all samples.
  std::int64_t groups;

  std::int64_t sets() const { return groups == 0 ? channels : samples * groups; }
};

/// Writes the statistics too, and each set's biased `variance` unless that is null.
void channel_norm(const Planes& x, const Standardization& norm, double epsilon, float* variance,
                  void* out, const Context& context);
/// The same with given statistics.
void apply_channel_norm(const Planes& x, const Standardization& norm, void* out,
                        const Context& context);
/// `is_applied` says that the statistics were given, and so do not depend on `x`.
void channel_norm_backward(const Planes& x, const Standardization& norm, bool is_applied,
                           const StandardGradients& gradients, const Context& context);

}  // namespace foothill
