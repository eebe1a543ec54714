// What every attention operator turns its arguments into, and hands to the kernel.

#pragma once

#include <span>

#include "torch/ops/attention/layout.h"

namespace foothill::npu::attention {

/// The width of the part of an MLA head that rope rotates.
inline constexpr std::int64_t kRopeWidth = 64;
/// Each softmax statistic is repeated to fill one of the chip's 32-byte blocks.
inline constexpr std::int64_t kRepeats = 8;

/// The tokens of one item, within the token axis of a tensor.
struct Span {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// 0 for None.
inline std::int64_t list_size(const Call& call, Name name) {
  return call.given(name) ? std::ssize(call[name].toListRef()) : 0;
}

/// Whether no tensor among these arguments has a symbolic size, and no list a symbolic element.
/// Reading those would tie a graph to one length, so the checks that need them wait until it runs.
bool is_concrete(const Call& call, std::initializer_list<const char*> names);

/// The spans that cumulative lengths stand for. They must cover `tokens`, unless `may_drop` lets
/// trailing zeros leave the last items out.
std::vector<Span> packed_spans(const Call& call, const char* argument,
                               std::span<const std::int64_t> ends, std::int64_t tokens,
                               bool may_drop);

/// Upstream's sparse modes. docs/guides/attention.md says what each shows.
enum SparseMode : std::int64_t {
  kMaskInBand = 0,
  kMaskAlone = 1,
  kCausalFromStart = 2,
  kCausalFromEnd = 3,
  kBandFromEnd = 4,
  kPrefix = 5,
  kCompressedPrefix = 6,
  kLastIsBand = 7,
  kFirstIsBand = 8,
  kTree = 9,
};

/// The keys that a query may see, as Sequence has them.
struct Band {
  std::int64_t begin = -kUnbounded;
  std::int64_t end = kUnbounded;
  std::int64_t prefix = 0;
};

/// How many keys before and after the diagonal a query sees, in the modes that ask.
struct Window {
  std::int64_t before = kUnbounded;
  std::int64_t after = kUnbounded;
};

void check_window(const Call& call, Window window);

/// The band of one of the modes 0 to 4.
Band band_of(const Call& call, std::int64_t mode, Window window, Span queries, Span keys);

struct Item {
  Span queries;
  Span keys;
  Band band;
  std::int64_t first_score = 0;  ///< The number of scores that the items before it have.
  std::int64_t first_page = 0;   ///< Its place in Problem::pages.
};

struct CacheGrids {
  Grid scale;
  Grid offset;
  bool per_element = false;
};

struct Gradients {
  Grid out;
  Grid query;
  Grid key;
  Grid value;
  Grid bias;  ///< Optional: float32 zeros, viewed as the bias is.
};

struct Problem {
  Problem(const Extents& query, const Extents& value, c10::ScalarType dtype, double scale);

  void add_item(Span queries, Span keys, Band band = {});
  /// The most queries, or keys, that an item has.
  std::int64_t longest(Span Item::* tokens) const;
  Sequence sequence(std::int64_t index) const;
  void forward() const;
  /// `like` names the device of the memory that a gradient of the bias needs.
  void backward(const Gradients& gradients, const Tensor& like) const;

  Attention attention;  ///< All but its sequences.
  std::vector<Item> items;
  std::int64_t scores = 0;
  std::vector<std::int32_t> pages;

  /// Items follow each other along one axis, and each has the mask and the bias from their corner.
  bool packed = false;
  /// Not 0 if packed items keep max and sum in a (heads, tokens, block_step) block each.
  std::int64_t block_step = 0;

  Grid query, key, value, out, mask, bias, max, sum, query_rope, key_rope;
  CacheGrids key_scales, value_scales;
};

/// Overwrites both statistics, and returns the first: -infinity where a query saw nothing.
inline Tensor into_log_sum_exp(const Tensor& max, const Tensor& sum) {
  return max.add_(sum.log_());
}

}  // namespace foothill::npu::attention
