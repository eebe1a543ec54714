// Arithmetic that several serving operators share. None of it checks its arguments.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torch/ops/attention/problem.h"
#include "torch/ops/core/call.h"

namespace foothill::npu::serving {

inline constexpr float kNothing = -std::numeric_limits<float>::infinity();
/// The width of MLA's compressed key.
inline constexpr std::int64_t kLatentWidth = 512;
using attention::kRepeats;
using attention::kRopeWidth;

/// The float32 product of two stacks of one dtype, without a float32 copy of either.
at::Tensor wide_product(const at::Tensor& left, const at::Tensor& right);

/// RMS norm over the last dimension, in float32.
at::Tensor normed(const at::Tensor& x, const at::Tensor& gamma, double epsilon);

/// DeepSeek's rope: moves the even elements before the odd ones, then turns the two halves. All
/// have 3 or 4 dimensions, and the result has the dtype of `x`.
at::Tensor unzipped_rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

/// Attention over all keys, from its parts. `lse` and `outs` are stacked, and `outs` has one more
/// dimension. Returns the float32 result and its log-sum-exp.
std::pair<at::Tensor, at::Tensor> merged(const at::Tensor& lse, const at::Tensor& outs);

/// Sequences of these lengths, one after another. Throws if they need more than `tokens`.
std::vector<attention::Span> spans_of(const Call& call, const char* name,
                                      const std::vector<std::int64_t>& lengths,
                                      std::int64_t tokens);

/// Sequences that each start a row of `room` tokens, and fill it unless `name` gives lengths.
std::vector<attention::Span> padded_spans(const Call& call, const char* name, std::int64_t count,
                                          std::int64_t room);

/// Throws unless two arguments describe as many sequences.
void check_same_count(const Call& call, const char* one, std::size_t count, const char* other,
                      std::size_t other_count);

}  // namespace foothill::npu::serving
