// Ranking, gating and the filters of sampling, against a stable sort and sums in float64.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "fixtures.h"
#include "kernels/ranking/gating.h"
#include "kernels/ranking/ranker.h"
#include "kernels/ranking/sampling.h"
#include "kernels/table.h"

namespace foothill::test {
namespace {

using enum DType;
using Columns = std::vector<std::int32_t>;

constexpr double kEndless = std::numeric_limits<double>::infinity();

/// The highest first, NaN above all, and of equal values the earlier.
Columns ranked(const Buffer& x, std::int64_t row) {
  std::vector<std::tuple<bool, double, std::int32_t>> keys;
  for (std::int32_t j = 0; j < x.view().columns; ++j) {
    const double value = x.get(row, j);
    keys.emplace_back(!std::isnan(value), std::isnan(value) ? 0 : -value, j);
  }
  std::ranges::sort(keys);
  Columns order;
  for (const auto& key : keys) order.push_back(std::get<2>(key));
  return order;
}

std::vector<double> softmax_of(const Buffer& x, std::int64_t row, const Columns& columns) {
  std::vector<double> shares;
  for (const std::int32_t column : columns) shares.push_back(std::exp(x.get(row, column)));
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= total;
  return shares;
}

FOOTHILL_TEST_ON_EVERY_TIER(Ranking);

TEST_P(Ranking, TheTopIsTheStartOfAStableSort) {
  const std::vector<double> odd{std::nan(""), kEndless, -kEndless, 0.0, -0.0, 1e-40, -std::nan("")};
  for (const std::int64_t width : {1, 7, 17, 64, 65, 128, 129, 300, 1031}) {
    Buffer x(kFloat32, 4, width);
    x.fill(random, -3, 3);
    for (std::int64_t j = 0; j < width; ++j) {
      x.set(0, j, std::round(x.get(0, j)));
      x.set(1, j, static_cast<double>(j));
      if (j % 3 == 0) x.set(2, j, odd[random() % odd.size()]);
    }
    Ranker ranker(kernel_table(GetParam()).ranking, width);
    for (std::int64_t row = 0; row < 4; ++row) {
      const Columns all = ranked(x, row);
      for (const std::int64_t k : {0, 1, 8, 9, 70, 1031}) {
        const std::int64_t count = std::min(k, width);
        const Positions top = ranker.top(FloatSpan(x.data<float>() + row * width, width), count);
        EXPECT_EQ(Columns(top.begin(), top.end()), Columns(all.begin(), all.begin() + count))
            << "row " << row << " of " << width << ", k " << k;
      }
    }
  }
}

TEST_P(Ranking, GatesWeighTheHighestLogits) {
  constexpr std::int64_t kTokens = 70, kChoices = 3;
  for (const DType dtype : {kBFloat16, kFloat32}) {
    for (const std::int64_t experts : {3, 19, 160}) {
      const Buffer x = Buffer(dtype, kTokens, experts).fill(random, 1, 6);
      const Buffer weights(dtype, kTokens, kChoices), chosen(kInt32, kTokens, kChoices);
      gate({.x = x.view(),
            .k = kChoices,
            .weighting = {.scale = 2},
            .experts = chosen.data<std::int32_t>(),
            .weights = weights.data()},
           context());
      std::vector<double> best, shares;
      for (std::int64_t token = 0; token < kTokens; ++token) {
        const Columns order = ranked(x, token);
        const std::vector<double> all = softmax_of(x, token, order);
        best.insert(best.end(), order.begin(), order.begin() + kChoices);
        for (std::int64_t i = 0; i < kChoices; ++i) shares.push_back(2 * all[i]);
      }
      EXPECT_TRUE(near(chosen, best)) << experts;
      EXPECT_TRUE(near(weights, shares, dtype == kFloat32 ? 1e-6 : 0x1.01p-8)) << experts;
    }
  }
}

TEST_P(Ranking, TopKKeepsTiesAndTopPDropsTheEarlierOfThem) {
  const std::vector<float> p{0, 0.31F, 0.57F, 0.93F, 1};
  for (const std::int64_t width : {1, 37, 2053}) {
    const Buffer x = Buffer(kBFloat16, 5, width).fill(random, -4, 4), out(kBFloat16, 5, width);
    for (const std::int64_t most : {5, 200, 2053}) {
      const std::vector<std::int64_t> k(p.size(), std::min(most, width));
      top_k_top_p(x.view(), k.data(), p.data(), out.data(), context());
      for (std::int64_t row = 0; row < 5; ++row) {
        Columns kept = ranked(x, row);
        const double least = x.get(row, kept[k[row] - 1]);
        std::erase_if(kept, [&](auto j) { return x.get(row, j) < least; });
        std::ranges::sort(kept, {}, [&](auto j) { return std::pair(x.get(row, j), j); });
        const std::vector<double> shares = softmax_of(x, row, kept);
        std::vector<double> expected(width, -kEndless);
        double sum = 0;
        for (std::size_t i = 0; i < kept.size(); ++i) {
          sum += shares[i];
          if (sum > 1 - p[row] || i + 1 == kept.size()) expected[kept[i]] = x.get(row, kept[i]);
        }
        for (std::int64_t j = 0; j < width; ++j) {
          ASSERT_EQ(out.get(row, j), expected[j]) << row << ", " << j << " of " << width;
        }
      }
    }
  }
}

TEST_P(Ranking, FiltersKeepTheLikeliestInOrder) {
  const std::vector<TokenFilters> filters{{.k = 9},     {.k = 150, .p = 0.6F},
                                          {.p = 0.83F}, {.p = 0},
                                          {.min_p = 1}, {.p = 0.99F, .min_p = 0.2F}};
  const Buffer x = Buffer(kFloat16, std::ssize(filters), 1501).fill(random, -5, 5);
  std::vector<Columns> found(filters.size());
  const auto consume = [&](const KeptTokens& kept) {
    found[kept.row].assign(kept.columns.begin(), kept.columns.end());
  };
  filter_tokens(x.view(), /*of_logits=*/true, filters.data(), consume, context());
  for (std::int64_t row = 0; row < std::ssize(filters); ++row) {
    const auto [k, p, min_p] = filters[row];
    Columns kept = ranked(x, row);
    if (k > 0) kept.resize(k);
    const std::vector<double> shares = softmax_of(x, row, kept);
    std::size_t count = 1;
    double sum = shares[0];
    while (count < kept.size() && sum < p) {
      if (min_p >= 1 || shares[count] < min_p * shares[0]) break;
      sum += shares[count++];
    }
    kept.resize(count);
    EXPECT_EQ(found[row], kept) << row;
  }
}

}  // namespace
}  // namespace foothill::test
