// Weighted sums of rows: how tokens go to their experts and come back.

#pragma once

#include <cstdint>
#include <span>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// Row `from` of input `source`, times `weight`, is part of row `to` of the output.
struct RowTerm {
  std::int64_t to;
  std::int64_t from;
  float weight = 1;
  int source = 0;
};

/// Sums each row's terms in float32, in their order. A row without terms becomes 0, and a lone term
/// of weight 1 is copied; only that suits types other than floats. The matrices have one type and
/// dense rows, and callers have checked the terms.
void mix_rows(std::span<const Matrix> in, std::span<const RowTerm> terms, const MutableMatrix& out,
              const Context& context);

/// For each term, the dot product of row `from` of `in` and row `to` of `other`: the gradient of
/// its weight. The matrices have one float type and dense rows.
void dot_rows(const Matrix& in, const Matrix& other, std::span<const RowTerm> terms, float* out,
              const Context& context);

}  // namespace foothill
