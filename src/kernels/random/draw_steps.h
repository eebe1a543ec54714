#pragma once

#include <cstdint>

#include "foothill/matrix.h"

namespace foothill {

struct Distribution {
  enum class Kind : std::uint8_t {
    kBernoulli,  ///< 1 with probability `a`, and else 0.
    kUniform,    ///< From `a` up to but without `b`, both of which the output's type holds.
    kNormal,     ///< Of mean `a` and standard deviation `b`.
  };
  Kind kind;
  float a;
  float b = 0;
};

/// A draw starts at a multiple of this, so that every width of vector gives the same numbers.
inline constexpr std::int64_t kDrawGroup = 32;

struct DrawTable {
  /// Elements `first` to `first + count` of the sequence that `key` names, in a float type or int8.
  void (*draw)(Distribution distribution, std::uint64_t key, std::int64_t first, std::int64_t count,
               DType dtype, void* out);
};

}  // namespace foothill
