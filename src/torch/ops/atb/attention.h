// What the attention operators of the ATB library share. Sequences are packed along one axis, their
// lengths are on the host, and keys are packed too or lie in a paged cache.

#pragma once

#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::atb {

/// The numbers of query heads and key heads. No key heads stands for as many as query heads.
std::pair<std::int64_t, std::int64_t> heads_of(const Call& call);
/// An argument (blocks, tokens, heads, width).
Tensor paged_cache(const Call& call, const char* name, c10::ScalarType dtype, std::int64_t heads);
void check_triangle_mask(const Call& call);

struct Operands {
  /// Takes tensors (tokens, heads, width) or paged caches, and reads the other arguments.
  Operands(const Call& call, Tensor q, Tensor k, Tensor v);

  /// This and attend() need values.
  attention::Problem problem(bool causal = false) const;
  /// Fills `lse`, (tokens, heads), if it is defined.
  Tensor attend(attention::Problem problem, c10::ScalarType dtype, const Tensor& lse = {}) const;
  void attend_into(const Tensor& out, attention::Problem problem) const;
  /// An argument for the result, whose heads may lie side by side.
  Tensor output(const char* name, c10::ScalarType dtype) const;

  const Call& call;
  Tensor query, key, value, query_rope, key_rope;
  double scale;
  std::optional<BlockTable> table;
};

}  // namespace foothill::npu::atb
