// The order of tokens among experts and ranks.

#pragma once

#include "torch/ops/matmul/mix_rows.h"

namespace foothill::npu {

/// How many experts each token chooses.
inline c10::SymInt top_k_of(const Tensor& choices) {
  return choices.defined() && choices.dim() == 2 ? choices.sym_size(1) : 1;
}

/// The positions of the keys in sorted order. Equal keys keep their order.
Integers sorted_order(const Integers& keys);

/// `sizes` is a table of `rows` rows. Gives it column by column.
Integers transposed_table(const Integers& sizes, std::int64_t rows);

/// The sum of each row of such a table.
Integers row_sums(const Integers& sizes, std::int64_t rows);

/// Where each of several runs of rows ends.
Integers ends_of(Integers sizes);

/// Tokens lie in runs, whose lengths the table `sizes` of `rows` rows gives. These terms put them
/// in the order of the transposed table: by expert instead of by rank, or back.
RowTerms transposing_terms(const Integers& sizes, std::int64_t rows);

}  // namespace foothill::npu
