// What the operators for mixtures of experts share: ordering, moving and quantising tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "chip/chip.h"
#include "kernels/quantize/codes.h"
#include "kernels/rowwise/mix_rows.h"
#include "torch/ops/checks.h"

namespace foothill::npu {

using Integers = std::vector<std::int64_t>;
using RowTerms = std::vector<RowTerm>;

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

/// Writes the first elements of a dense int32 or int64 tensor.
void write_integers(const Integers& values, const at::Tensor& out);

/// Quantises each row of a dense float matrix with a float32 scale of its own. `codes` and `scales`
/// are dense too, and `code` has eight bits.
void quantize_rows(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& scales,
                   Code code = Code::kInt8);

inline bool is_chip(Generation generation) { return current_chip().generation == generation; }

/// Throws, naming the setting, if the chip is an Ascend 910B.
void require_a3(const Checks& check, std::string_view what = "this operator");

}  // namespace foothill::npu
