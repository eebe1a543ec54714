// What the operators for mixtures of experts share: ordering and moving tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "kernels/rowwise/mix_rows.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {

using RowTerms = std::vector<RowTerm>;

/// How many experts each token chooses.
inline c10::SymInt top_k_of(const at::Tensor& choices) {
  return choices.defined() && choices.dim() == 2 ? choices.sym_size(1) : 1;
}

/// The positions of the keys in sorted order. Equal keys keep their order.
Integers sorted_order(const Integers& keys);

/// Where each of several runs starts, and then where the last one ends.
Integers starts_of(const Integers& sizes);

/// `sizes` is a table of `rows` rows. Gives it column by column.
Integers transposed_table(const Integers& sizes, std::int64_t rows);

/// Tokens lie in runs, whose lengths the table `sizes` of `rows` rows gives. These terms put them
/// in the order of the transposed table: by expert instead of by rank, or back.
RowTerms transposing_terms(const Integers& sizes, std::int64_t rows);

/// Fills the dense tensor `out`, whose rows are as long as those of the matrix `in`.
void mix_into(const at::Tensor& in, const RowTerms& terms, const at::Tensor& out);

/// A new tensor of `rows` rows like those of `in`. Of a meta tensor, only the shape is made.
at::Tensor mixed(const at::Tensor& in, const RowTerms& terms, const c10::SymInt& rows);

}  // namespace foothill::npu
