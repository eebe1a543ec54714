#include "kernels/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "fixtures.h"

namespace foothill::test {
namespace {

using enum DType;

struct Case {
  const char* name;
  std::int64_t queries, keys;
  std::int64_t heads = 2, key_heads = 2, key_width = 24, value_width = key_width;
  std::int64_t band_begin = -kUnbounded, band_end = kUnbounded, prefix = 0;
  bool mask = false, bias = false, sink = false;
  float scale = 0.4F, keep = 1;
};

const Case kCases[] = {
    {.name = "one key", .queries = 1, .keys = 1, .key_width = 1},
    {.name = "ragged", .queries = 53, .keys = 291, .key_width = 37, .value_width = 19},
    {.name = "causal groups", .queries = 70, .keys = 270, .heads = 6, .band_end = 201},
    {.name = "rows that see nothing", .queries = 120, .keys = 40, .band_end = -60},
    {.name = "window",
     .queries = 330,
     .keys = 330,
     .heads = 1,
     .key_heads = 1,
     .band_begin = -45,
     .band_end = 9},
    {.name = "prefix", .queries = 60, .keys = 60, .band_end = 1, .prefix = 37},
    {.name = "mask", .queries = 50, .keys = 300, .heads = 4, .mask = true},
    {.name = "bias and sink",
     .queries = 35,
     .keys = 70,
     .heads = 4,
     .band_end = 20,
     .bias = true,
     .sink = true},
    {.name = "dropout", .queries = 41, .keys = 263, .heads = 4, .keep = 0.7F},
    {.name = "negative scale", .queries = 9, .keys = 40, .band_end = 7, .scale = -0.5F},
    {.name = "decode", .queries = 1, .keys = 1700, .heads = 14, .key_width = 70, .mask = true},
    {.name = "decode, whole vectors",
     .queries = 1,
     .keys = 301,
     .key_width = 80,
     .value_width = 176},
    {.name = "decode, two heads", .queries = 1, .keys = 45, .heads = 4, .key_width = 112},
    {.name = "decode, seven heads",
     .queries = 1,
     .keys = 1100,
     .heads = 14,
     .key_width = 16,
     .value_width = 112,
     .mask = true},
    {.name = "split window",
     .queries = 13,
     .keys = 1600,
     .key_heads = 1,
     .band_begin = 1100,
     .sink = true},
    {.name = "no keys", .queries = 3, .keys = 0},
    {.name = "no queries", .queries = 0, .keys = 5},
};

/// Doubles, with a row for each token and head, as in a Buffer of the same shape.
using Table = std::vector<std::vector<double>>;

Table table_of(const Buffer& buffer) {
  Table table(buffer.view().rows, std::vector<double>(buffer.view().columns));
  for (std::size_t i = 0; i < table.size(); ++i) {
    for (std::size_t j = 0; j < table[i].size(); ++j) table[i][j] = buffer.get(i, j);
  }
  return table;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_multiple(std::vector<double>& sums, double factor, const std::vector<double>& row) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * row[i];
}

/// The norm of the difference, over that of `expected` or of a floor.
double error(const Buffer& buffer, const Table& expected) {
  Table difference = table_of(buffer);
  double squares = 0;
  double size = 1;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    add_multiple(difference[i], -1, expected[i]);
    squares += dot(difference[i], difference[i]);
    size += dot(expected[i], expected[i]);
  }
  return std::sqrt(squares / size);
}

template <class T>
Rows<T> rows_of(const Buffer& buffer, std::int64_t heads) {
  const std::int64_t stride = buffer.view().row_stride;
  return {static_cast<T*>(buffer.view().data), stride, heads * stride};
}

/// The tensors of one sequence, token by token.
struct Problem {
  Problem(const Case& shape, DType dtype, std::mt19937& random)
      : c(shape),
        query(Buffer(dtype, c.queries * c.heads, c.key_width).fill(random, -2, 2)),
        key(Buffer(dtype, c.keys * c.key_heads, c.key_width).fill(random, -2, 2)),
        value(Buffer(dtype, c.keys * c.key_heads, c.value_width).fill(random, -2, 2)),
        out_gradient(Buffer(dtype, c.queries * c.heads, c.value_width).fill(random, -1, 1)),
        mask(Buffer(kInt8, c.queries * c.heads, c.keys).fill(random, -1, 1)),
        bias(Buffer(dtype, c.queries * c.heads, c.keys).fill(random, -4, 4)),
        sinks(Buffer(kFloat32, 1, c.heads).fill(random, 0, 12)),
        out(dtype, c.queries * c.heads, c.value_width),
        max(kFloat32, c.queries * c.heads, 1),
        sum(kFloat32, c.queries * c.heads, 1),
        query_gradient(dtype, c.queries * c.heads, c.key_width),
        key_gradient(dtype, c.keys * c.key_heads, c.key_width),
        value_gradient(dtype, c.keys * c.key_heads, c.value_width),
        score_gradient(Buffer(kFloat32, c.queries * c.heads, c.keys).fill(0)) {
    // Whole runs at both ends, and one whole row, for the kernel to skip.
    for (std::int64_t row = 0; row < mask.view().rows; ++row) {
      for (std::int64_t j = 0; j < c.keys; ++j) {
        if (row == 5 || j < 70 || j > c.keys * 3 / 4) mask.set(row, j, 1);
      }
    }
    sequence = {.queries = c.queries,
                .keys = c.keys,
                .query = rows_of<const void>(query, c.heads),
                .key = rows_of<const void>(key, c.key_heads),
                .value = rows_of<const void>(value, c.key_heads),
                .out = rows_of<void>(out, c.heads),
                .band_begin = c.band_begin,
                .band_end = c.band_end,
                .prefix = c.prefix,
                .max = rows_of<float>(max, c.heads),
                .sum = rows_of<float>(sum, c.heads),
                .dropout_start = 3};
    if (c.mask) sequence.mask = rows_of<const std::uint8_t>(mask, c.heads);
    if (c.bias) sequence.bias = rows_of<const void>(bias, c.heads);
    attention = {.sequences = 1,
                 .sequence = [this](std::int64_t) { return sequence; },
                 .heads = c.heads,
                 .key_heads = c.key_heads,
                 .key_width = c.key_width,
                 .value_width = c.value_width,
                 .dtype = dtype,
                 .scale = c.scale,
                 .bias_scale = 0.5F,
                 .sinks = c.sink ? static_cast<const float*>(sinks.view().data) : nullptr,
                 .dropout = {.keep = c.keep, .seed = 7, .offset = 4}};
  }

  void run(const Context& context) const {
    attention_forward(attention, context);
    const SequenceGradients gradients{
        rows_of<const void>(out_gradient, c.heads), rows_of<void>(query_gradient, c.heads),
        rows_of<void>(key_gradient, c.key_heads), rows_of<void>(value_gradient, c.key_heads),
        rows_of<float>(score_gradient, c.heads)};
    attention_backward(attention, [&](std::int64_t) { return gradients; }, context);
  }

  std::vector<std::uint8_t> dropout_bits(const Context& context) const {
    std::vector<std::uint8_t> bits((3 + c.heads * c.queries * c.keys + 7) / 8);
    write_dropout_bits(attention.dropout, bits.data(), std::ssize(bits), context);
    return bits;
  }

  std::string results() const {
    std::string all;
    for (const Buffer* buffer :
         {&out, &max, &sum, &query_gradient, &key_gradient, &value_gradient}) {
      all += buffer->raw();
    }
    return all;
  }

  Case c;
  Buffer query, key, value, out_gradient, mask, bias, sinks;
  Buffer out, max, sum, query_gradient, key_gradient, value_gradient, score_gradient;
  Sequence sequence;
  Attention attention;
};

/// The textbook formulas, one row at a time.
struct Expected {
  Expected(const Problem& p, const std::vector<std::uint8_t>& bits) {
    const Case& c = p.c;
    const Table q = table_of(p.query), k = table_of(p.key), v = table_of(p.value);
    const Table dy = table_of(p.out_gradient);
    out = Table(q.size(), std::vector<double>(c.value_width));
    query = Table(q.size(), std::vector<double>(c.key_width));
    key = Table(k.size(), std::vector<double>(c.key_width));
    value = Table(k.size(), std::vector<double>(c.value_width));
    scores = Table(q.size(), std::vector<double>(c.keys));
    for (std::int64_t row = 0; row < std::ssize(q); ++row) {
      const std::int64_t i = row / c.heads, head = row % c.heads;
      const auto key_row = [&](std::int64_t j) {
        return j * c.key_heads + head / (c.heads / c.key_heads);
      };
      std::vector<double> weights(c.keys, -INFINITY), keep(c.keys);
      double row_max = c.sink ? p.sinks.get(0, head) : -INFINITY;
      for (std::int64_t j = 0; j < c.keys; ++j) {
        const std::int64_t bit = 3 + (head * c.queries + i) * c.keys + j;
        keep[j] = (bits[bit / 8] >> bit % 8 & 1) / double{c.keep};
        const bool in_band = (j >= i + c.band_begin && j < i + c.band_end) || j < c.prefix;
        if (!in_band || (c.mask && p.mask.get(row, j) != 0)) continue;
        weights[j] = c.scale * dot(q[row], k[key_row(j)]) + (c.bias ? p.bias.get(row, j) / 2 : 0);
        row_max = std::max(row_max, weights[j]);
      }
      max.push_back(row_max);
      sum.push_back(c.sink ? std::exp(p.sinks.get(0, head) - row_max) : 0);
      if (row_max == -INFINITY) continue;
      for (double& weight : weights) sum.back() += weight = std::exp(weight - row_max);
      for (std::int64_t j = 0; j < c.keys; ++j) {
        weights[j] /= sum.back();
        add_multiple(out[row], weights[j] * keep[j], v[key_row(j)]);
      }
      const double delta = dot(dy[row], out[row]);
      for (std::int64_t j = 0; j < c.keys; ++j) {
        scores[row][j] = weights[j] * (keep[j] * dot(dy[row], v[key_row(j)]) - delta);
        add_multiple(value[key_row(j)], weights[j] * keep[j], dy[row]);
        add_multiple(key[key_row(j)], c.scale * scores[row][j], q[row]);
        add_multiple(query[row], c.scale * scores[row][j], k[key_row(j)]);
      }
    }
  }

  Table out, query, key, value, scores;
  std::vector<double> max, sum;
};

double tolerance(DType dtype) { return dtype == kFloat32 ? 3e-6 : dtype == kFloat16 ? 8e-4 : 6e-3; }

FOOTHILL_TEST_ON_EVERY_TIER(FlashAttention);

TEST_P(FlashAttention, BothPassesFollowTheirFormulas) {
  for (const Case& c : kCases) {
    for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
      SCOPED_TRACE(testing::Message() << c.name << " in " << name(dtype));
      const Problem p(c, dtype, random);
      p.run(context());
      const Expected expected(p, p.dropout_bits(context()));
      EXPECT_LT(error(p.out, expected.out), tolerance(dtype));
      EXPECT_LT(error(p.query_gradient, expected.query), tolerance(dtype));
      EXPECT_LT(error(p.key_gradient, expected.key), tolerance(dtype));
      EXPECT_LT(error(p.value_gradient, expected.value), tolerance(dtype));
      EXPECT_LT(error(p.score_gradient, expected.scores), tolerance(dtype));
      for (std::int64_t row = 0; row < std::ssize(expected.max); ++row) {
        const double row_max = p.max.get(row, 0);
        ASSERT_TRUE(row_max == expected.max[row] || std::abs(row_max - expected.max[row]) < 2e-4)
            << row;
        ASSERT_NEAR(p.sum.get(row, 0), expected.sum[row], 2e-4 * expected.sum[row]) << row;
      }
    }
  }
}

TEST_P(FlashAttention, ThreadsChangeNoBit) {
  for (const Case& c : {Case{.name = "causal",
                             .queries = 300,
                             .keys = 800,
                             .key_heads = 1,
                             .key_width = 8,
                             .band_end = 501},
                        Case{.name = "decode", .queries = 2, .keys = 3000}}) {
    const Problem p(c, kFloat32, random);
    p.run(context(1));
    const std::string alone = p.results();
    for (const int threads : {2, 16}) {
      p.run(context(threads));
      EXPECT_TRUE(p.results() == alone) << c.name << " on " << threads;
    }
  }
}

TEST_P(FlashAttention, GivenDropoutBitsActAsTheirSeedDoes) {
  Problem p({.name = "dropout", .queries = 11, .keys = 75, .keep = 0.5F}, kFloat32, random);
  p.run(context());
  const std::string seeded = p.results();
  const auto bits = p.dropout_bits({Isa::kPortable});
  p.attention.dropout = {.keep = 0.5F, .bits = bits.data()};
  p.run(context());
  EXPECT_TRUE(p.results() == seeded);
}

TEST_P(FlashAttention, DropoutBitsAreFairAndUnrelated) {
  constexpr std::int64_t kBytes = 1 << 15;
  const auto draw = [&](std::uint64_t seed, std::uint64_t offset) {
    std::vector<std::uint8_t> bits(kBytes + 512);
    write_dropout_bits({0.75F, seed, offset}, bits.data(), std::ssize(bits), context());
    return bits;
  };
  const auto both_kept = [&](const std::uint8_t* a, const std::uint8_t* b) {
    double count = 0;
    for (std::int64_t i = 0; i < kBytes; ++i) count += std::popcount<std::uint8_t>(a[i] & b[i]);
    return count / (8 * kBytes);
  };
  const auto bits = draw(0, 0);
  EXPECT_NEAR(both_kept(bits.data(), bits.data()), 0.75, 4e-3);
  EXPECT_NEAR(both_kept(bits.data(), draw(1, 0).data()), 0.5625, 4e-3);
  EXPECT_NEAR(both_kept(bits.data(), draw(0, 1).data()), 0.5625, 4e-3);
  for (const int shift : {1, 16, 512})
    EXPECT_NEAR(both_kept(bits.data(), &bits[shift]), 0.5625, 4e-3);
}

TEST_P(FlashAttention, PagesRopePartsAndIntegerCachesAreViewsOfTheSameKeys) {
  constexpr std::int64_t kKeys = 300, kWidth = 20, kRope = 6;
  for (const std::int64_t queries : {1, 20}) {
    for (const std::int64_t page_size : {16, 128}) {
      for (const DType stored : {kFloat16, kInt8, kInt4}) {
        Problem p({.name = "cache",
                   .queries = queries,
                   .keys = kKeys,
                   .heads = 4,
                   .key_width = kWidth + kRope,
                   .value_width = kWidth},
                  kFloat16, random);
        std::vector<std::int32_t> pages((kKeys + page_size - 1) / page_size);
        std::iota(pages.rbegin(), pages.rend(), 0);
        const std::int64_t slots = std::ssize(pages) * page_size * 2;
        const Buffer keys = Buffer(stored, slots, kWidth).fill(random, -7, 7);
        const Buffer values = Buffer(stored, slots, kWidth).fill(random, -7, 7);
        Buffer rope(kFloat16, slots, kRope);
        // Keys have a scale for each head and element; values, an offset for each token and head.
        Buffer scales(kFloat32, 2, kWidth);
        Buffer offsets(kFloat32, kKeys * 2, 1);
        const bool integer = stored != kFloat16;
        for (std::int64_t row = 0; row < kKeys * 2; ++row) {
          const std::int64_t slot =
              pages[row / 2 / page_size] * page_size * 2 + row % (page_size * 2);
          offsets.set(row, 0, integer ? row % 3 : 0);
          for (std::int64_t i = 0; i < kWidth; ++i) {
            scales.set(row % 2, i,
                       integer ? std::ldexp(1, -1 - static_cast<int>((i + row % 2) % 3)) : 1);
            p.key.set(row, i, keys.get(slot, i) * scales.get(row % 2, i));
            p.value.set(row, i, values.get(slot, i) + offsets.get(row, 0));
          }
          for (std::int64_t i = 0; i < kRope; ++i) rope.set(slot, i, p.key.get(row, kWidth + i));
        }
        const auto paged = [&](const Buffer& buffer) {
          auto rows = rows_of<const void>(buffer, 2);
          rows.page_stride = page_size * rows.token_stride;
          return rows;
        };
        p.sequence.pages = pages.data();
        p.sequence.key = paged(keys);
        p.sequence.value = paged(values);
        p.sequence.key_rope = paged(rope);
        p.sequence.query_rope = p.sequence.query;
        p.sequence.query_rope.data = p.query.view().at(0, kWidth);
        p.sequence.key_scales = {.scale = {static_cast<const float*>(scales.view().data), kWidth},
                                 .per_element = true};
        p.sequence.value_scales = {.offset = rows_of<const float>(offsets, 2)};
        p.attention.key_width = kWidth;
        p.attention.rope_width = kRope;
        p.attention.page_size = page_size;
        p.attention.cache_dtype = stored;
        attention_forward(p.attention, context());
        EXPECT_LT(error(p.out, Expected(p, p.dropout_bits(context())).out), tolerance(kFloat16))
            << queries << " queries, pages of " << page_size << ", " << name(stored);
      }
    }
  }
}

TEST_P(FlashAttention, HugeScoresStayFiniteAndNanStaysInItsRow) {
  Problem p(
      {.name = "huge", .queries = 20, .keys = 300, .heads = 1, .key_heads = 1, .scale = 1e12F},
      kFloat32, random);
  const Expected expected(p, p.dropout_bits(context()));
  attention_forward(p.attention, context());
  EXPECT_LT(error(p.out, expected.out), 1e-6);
  p.query.set(3, 0, NAN);
  attention_forward(p.attention, context());
  for (int row = 0; row < 20; ++row) EXPECT_EQ(std::isnan(p.out.get(row, 0)), row == 3);
}

}  // namespace
}  // namespace foothill::test
