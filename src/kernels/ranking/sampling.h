// Top-k, top-p and min-p filters of dense rows of logits. A row has from 1 to 2^31 - 1 of them.

#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

/// Copies what passes to `out`, which is like `logits`, and makes the rest minus infinity. Either
/// filter may be null. `k` keeps all that equal the k-th highest. Then `p` drops the least likely,
/// the earlier first, while their probabilities add up to at most `1 - p`; but not the last.
void top_k_top_p(const Matrix& logits, const std::int64_t* k, const float* p, void* out,
                 const Context& context);

/// Filters that keep the likeliest tokens, and of equal ones the earlier. One always stays.
struct TokenFilters {
  std::int64_t k = 0;  ///< At most the number of tokens, or 0 for all.
  float p = 1;         ///< Keeps a token if the likelier ones add up to less.
  float min_p = 0;     ///< Keeps a token that has this share of the highest probability.
};

/// The tokens of a row that pass. The likeliest comes first if there is a `k`, a `p` below 1 or a
/// `min_p` from 1 on; otherwise they keep their order.
struct KeptTokens {
  std::int64_t row;
  std::span<const std::int32_t> columns;
  std::span<const float> probabilities;
  const float* values;  ///< The whole row.
};

/// `x` holds logits, whose softmax is taken after `k`, or else probabilities. There are filters for
/// each row. Several threads call `consume` at once.
void filter_tokens(const Matrix& x, bool of_logits, const TokenFilters* filters,
                   const std::function<void(const KeptTokens&)>& consume, const Context& context);

}  // namespace foothill
