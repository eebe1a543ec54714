// What the operators for mixtures of experts share: ordering and moving tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torch/ops/matmul/mix_rows.h"

namespace foothill::npu {

/// How many experts each token chooses.
inline c10::SymInt top_k_of(const at::Tensor& choices) {
  return choices.defined() && choices.dim() == 2 ? choices.sym_size(1) : 1;
}

/// The positions of the keys in sorted order. Equal keys keep their order.
Integers sorted_order(const Integers& keys);

/// `sizes` is a table of `rows` rows. Gives it column by column.
Integers transposed_table(const Integers& sizes, std::int64_t rows);

/// Tokens lie in runs, whose lengths the table `sizes` of `rows` rows gives. These terms put them
/// in the order of the transposed table: by expert instead of by rank, or back.
RowTerms transposing_terms(const Integers& sizes, std::int64_t rows);

/// TEMPORARY: use mix_rows().
at::Tensor mixed(const at::Tensor& in, const RowTerms& terms, const c10::SymInt& rows);

}  // namespace foothill::npu
