// Weighted sums of a tensor's rows: how tokens go to their experts and come back.

#pragma once

#include "kernels/rowwise/mix_rows.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {

using RowTerms = std::vector<RowTerm>;

/// Where each of several runs of rows starts, and then where the last one ends.
Integers starts_of(const Integers& sizes);

/// Fills the dense tensor `out`, whose rows are as long as those of the matrix `in`.
void mix_rows_into(const Tensor& in, const RowTerms& terms, const Tensor& out);

/// The same from several matrices of one dtype, which the terms name by their positions.
void mix_rows_into(const Tensors& in, const RowTerms& terms, const Tensor& out);

/// A new tensor of `rows` rows like those of `in`. Without values, only the shape is made.
Tensor mix_rows(const Call& call, const Tensor& in, const RowTerms& terms, const c10::SymInt& rows);

}  // namespace foothill::npu
