// Attention in which each run of queries sees its own choice of keys. The chosen rows are gathered
// for the tuned kernel, so the cost follows what is chosen.

#pragma once

#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu {

/// Queries that see the same keys.
struct Part {
  std::int64_t batch;
  attention::Span tokens;
  attention::Span heads;
  std::int64_t key_head;
  Integers slots;
};

/// The tokens before `visible` in the blocks that `blocks` lists, for a sequence of `tokens`. A
/// block of -1 is none.
Integers chosen_tokens(const Call& call, const char* name, const at::Tensor& blocks,
                       std::int64_t block_size, std::int64_t tokens, std::int64_t visible);

/// One pass, forward or backward. Every tensor is a view (batch, tokens, heads, width), and those
/// of keys are read as pages.
struct Selection {
  struct Gradients {
    at::Tensor out;
    /// Contiguous float32 sums, from zero. Rows of the query and the key end in their rope.
    at::Tensor query, key, value;
  };

  /// Makes the pass a backward one, which reads `out`, `max` and `sum`.
  void reverse(const at::Tensor& out_gradient);
  /// A part without keys leaves its results as they are.
  void run(const Part& part) const;

  at::Tensor query, key, value;
  double scale = 1;
  at::Tensor query_rope = {}, key_rope = {};  ///< Optional.
  at::Tensor sinks = {};                      ///< Optional: contiguous float32, one for each head.
  at::Tensor out = {};                        ///< With dense rows, in a forward pass.
  at::Tensor max = {}, sum = {};              ///< Float32, and one element wide.
  Gradients gradients = {};
};

}  // namespace foothill::npu
