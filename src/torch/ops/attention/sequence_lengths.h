// The tokens of each sequence, from lengths that are not cumulative.

#pragma once

#include "torch/ops/attention/problem.h"

namespace foothill::npu::attention {

/// How many lengths a list or a tensor holds.
inline c10::SymInt count_of(const Call& call, const char* name) {
  if (call[name].isList()) return std::ssize(call[name].toListRef());
  call.require(call.given(name), name, " must be a tensor, but got None");
  const c10::ScalarType dtype = call[name].toTensor().scalar_type();
  call.require(dtype == at::kInt || dtype == at::kLong, name, " must be int32 or int64, but got ",
               dtype_name(dtype));
  return call[name].toTensor().sym_numel();
}

inline void check_same_count(const Call& call, const char* one, const c10::SymInt& count,
                             const char* other, const c10::SymInt& other_count) {
  call.require(count == other_count, one, " and ", other,
               " must describe as many sequences, but got ", count, " and ", other_count);
}

/// Sequences of these lengths, one after another. Throws if they need more than `tokens`.
inline std::vector<Span> consecutive_spans(const Call& call, const char* name,
                                           c10::IntArrayRef lengths, const c10::SymInt& tokens) {
  std::vector<Span> spans;
  std::int64_t first = 0;
  for (const std::int64_t length : lengths) {
    call.require(length >= 0 && tokens - first >= length, name,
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
  check_same_count(call, name, std::ssize(spans), "the batch", count);
  return spans;
}

}  // namespace foothill::npu::attention
