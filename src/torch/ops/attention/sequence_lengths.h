// The tokens of each sequence, from lengths that are not cumulative.

#pragma once

#include "torch/ops/attention/problem.h"

namespace foothill::npu::attention {

inline void check_same_count(const Call& call, const char* one, std::size_t count,
                             const char* other, std::size_t other_count) {
  call.require(count == other_count, one, " and ", other,
               " must describe as many sequences, but got ", count, " and ", other_count);
}

/// Sequences of these lengths, one after another. Throws if they need more than `tokens`.
inline std::vector<Span> consecutive_spans(const Call& call, const char* name,
                                           c10::IntArrayRef lengths, std::int64_t tokens) {
  std::vector<Span> spans;
  std::int64_t first = 0;
  for (const std::int64_t length : lengths) {
    call.require(length >= 0 && length <= tokens - first, name,
                 " must hold lengths that add up to at most ", tokens, " tokens, but got ",
                 lengths);
    spans.push_back({first, length});
    first += length;
  }
  return spans;
}

/// Sequences that each start a row of `room` tokens, and fill it unless `name` gives lengths.
inline std::vector<Span> padded_spans(const Call& call, const char* name, std::int64_t count,
                                      std::int64_t room) {
  if (!call.given(name)) return std::vector<Span>(count, {0, room});
  std::vector<Span> spans;
  for (const std::int64_t length : call.integers(name, 0, room)) spans.push_back({0, length});
  check_same_count(call, name, spans.size(), "the batch", count);
  return spans;
}

}  // namespace foothill::npu::attention
