// The vectorised steps that quantisers are made of. Each works on a piece of a row, as float32.

#pragma once

#include <cstdint>

#include "kernels/quantize/codes.h"

namespace foothill {

/// One value for each element of a piece, or one that all share. Without data, none.
struct Factors {
  const float* data = nullptr;
  bool shared = false;
};

/// What is measured of a block. A NaN wins kMagnitude, and one of the other two.
enum class Extreme : std::uint8_t { kMagnitude, kHighest, kLowest };

/// The piece that will be read next. Fetching it overlaps with the arithmetic of this one.
struct Prefetch {
  const void* data = nullptr;
  std::int64_t element_bytes = 0;
};

/// `x / scale + offset` or `x * scale + offset`, with each operation rounded to float32.
struct Encoding {
  Factors scale = {};
  Factors offset = {};
  bool divide = false;
  Rounding rounding = Rounding::kNearestEven;
  Prefetch ahead = {};
};

/// How a row of one group's integer sums enters the totals:
/// `total += (sum - excess - row_sum * offset) * scale * row_scale`.
struct GroupTerm {
  const std::int32_t* excess = nullptr;
  float row_sum = 0;
  Factors offset = {};
  Factors scale = {};
  float row_scale = 1;
};

/// Floats that `broadcast` may write past its count.
inline constexpr std::int64_t kBroadcastPadding = 16;

struct QuantizeTable {
  /// Folds each run of `block` elements into its entry of `extremes`.
  void (*measure)(const float* in, std::int64_t count, std::int64_t block, Extreme extreme,
                  float* extremes);
  /// Repeats strided values, the first `first` times and the others `block` times each.
  void (*broadcast)(const float* values, std::int64_t stride, std::int64_t first,
                    std::int64_t block, std::int64_t count, float* out);
  /// `(in + offset) * scale`. `out` may be `in`, and must be if there is neither.
  void (*rescale)(const float* in, std::int64_t count, Factors offset, Factors scale, float* out);
  /// The unused half of a last byte becomes 0.
  void (*encode)(const float* in, std::int64_t count, const Encoding& encoding, Code code,
                 void* out);
  void (*decode)(const void* in, Code code, std::int64_t count, float* out);
  void (*accumulate)(const std::int32_t* sums, std::int64_t count, GroupTerm term, float* totals);
};

}  // namespace foothill
