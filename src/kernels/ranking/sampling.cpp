#include "kernels/ranking/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/ranking/ranker.h"
#include "kernels/rowwise/softmax.h"
#include "kernels/table.h"
#include "support/parallel.h"

namespace foothill {
namespace {

using enum DType;

constexpr float kEndless = std::numeric_limits<float>::infinity();

/// Two probabilities. Those below `low` add up to `below`, which is within a budget, and those from
/// `high` on are beyond it. So the cut is among those between, and only they need sorting.
struct Bracket {
  float low, high;
  double below;
};

/// `low` is at most the highest probability.
Bracket bracket(const KernelTable& table, FloatSpan shares, double budget) {
  // Bisecting the bits bisects the logarithm. This many rounds leave a quarter of an octave.
  const int rounds = std::ssize(shares) > kMaxOrdered ? 9 : 0;
  const float highest = table.softmax.highest({shares.data(), kFloat32}, std::ssize(shares));
  Bracket found{0, std::nextafter(std::max(highest, 0.0F), kEndless), 0};
  for (int round = 0; round < rounds; ++round) {
    const auto middle = std::bit_cast<float>(
        (std::bit_cast<std::uint32_t>(found.low) + std::bit_cast<std::uint32_t>(found.high)) / 2);
    const double below = table.ranking.sum_below(shares.data(), std::ssize(shares), middle);
    found = below <= budget ? Bracket{middle, found.high, below}
                            : Bracket{found.low, middle, found.below};
  }
  return found;
}

/// One thread's working memory, and the filters of a row.
class Sieve {
 public:
  Sieve(const KernelTable& table, const Matrix& x)
      : table_(table),
        x_(x),
        ranker_(table.ranking, x.columns),
        memory_(bytes(kFloat32, 2 * x.columns)) {}

  /// The row as float32. The filters apply to it.
  const float* read(std::int64_t row) {
    const void* data = x_.at(row, 0);
    if (x_.dtype != kFloat32) {
      table_.convert(data, x_.dtype, shares() + x_.columns, kFloat32, x_.columns);
      data = shares() + x_.columns;
    }
    row_ = FloatSpan(static_cast<const float*>(data), x_.columns);
    return row_.data();
  }

  /// What top_k_top_p() keeps, in any order. A `k` of 0 is none.
  Positions passing(std::int64_t k, const float* p) {
    if (k == 0 || k == x_.columns) {
      return p != nullptr ? nucleus(*p) : ranker_.not_below(row_, -kEndless);
    }
    Positions kept = ranker_.leading(row_, k);
    // A NaN among the highest hides the k-th, as it does in a minimum.
    if (std::isnan(row_[kept[0]])) return ranker_.not_below(row_, -kEndless);
    while (row_[kept.back()] < row_[kept[k - 1]]) kept = kept.first(kept.size() - 1);
    if (p == nullptr) return kept;
    std::ranges::reverse(kept);
    ranker_.sort(row_, kept);
    gather(kept, /*of_logits=*/true);
    return without_tail(kept, 0, *p, [&](std::size_t i) { return shares()[i]; });
  }

  /// What filter_tokens() keeps. shares() are then their probabilities.
  Positions likeliest(const TokenFilters& filters, bool of_logits) {
    Positions kept = filters.k > 0 ? ranker_.top(row_, filters.k) : candidates(filters, of_logits);
    if (filters.k > 0) gather(kept, of_logits);
    if (filters.p < 1) {
      std::size_t count = 0;
      double sum = 0;
      for (const float share : FloatSpan(shares(), kept.size())) {
        count += static_cast<float>(sum += share) - share < filters.p ? 1 : 0;
      }
      kept = kept.first(std::max<std::size_t>(count, 1));
    }
    if (filters.min_p >= 1) return kept.first(1);
    return filters.min_p > 0 ? without_unlikely(kept, filters.min_p) : kept;
  }

  float* shares() const { return memory_.data<float>(); }

 private:
  FloatSpan all_shares() const { return {shares(), row_.size()}; }

  /// Makes shares() the probabilities of these tokens alone.
  void gather(Positions kept, bool of_logits) const {
    std::ranges::transform(kept, shares(), [&](std::int32_t column) { return row_[column]; });
    if (of_logits) softmax_row(table_.softmax, {shares(), kFloat32}, std::ssize(kept), shares());
  }

  /// Drops the last tokens, whose probabilities `share` gives, while they and `dropped` add up to
  /// at most `1 - p`.
  template <class Share>
  static Positions without_tail(Positions kept, double dropped, float p, const Share& share) {
    std::size_t count = kept.size();
    while (count > 1 && static_cast<float>(dropped += share(count - 1)) <= 1 - p) --count;
    return kept.first(count);
  }

  Positions nucleus(float p) {
    softmax_row(table_.softmax, {row_.data(), kFloat32}, x_.columns, shares());
    if (std::isnan(shares()[0]) || !(p <= 1)) return ranker_.not_below(row_, -kEndless);
    const Bracket cut = bracket(table_, all_shares(), 1 - p);
    const Positions kept = ranker_.not_below(all_shares(), cut.low);
    // Of equal tokens the later stay, so the doubtful ones end up last and in reverse.
    std::size_t sure = 0;
    std::vector<std::int32_t> doubtful;
    for (const std::int32_t column : kept) {
      if (shares()[column] >= cut.high) {
        kept[sure++] = column;
      } else {
        doubtful.push_back(column);
      }
    }
    std::ranges::reverse_copy(doubtful, kept.subspan(sure).begin());
    ranker_.sort(row_, kept.subspan(sure));
    return without_tail(kept, cut.below, p, [&](std::size_t i) { return shares()[kept[i]]; });
  }

  /// Without a `k`: the tokens that may pass, in their final order, with their shares().
  Positions candidates(const TokenFilters& filters, bool of_logits) {
    if (of_logits) {
      softmax_row(table_.softmax, {row_.data(), kFloat32}, x_.columns, shares());
    } else {
      std::ranges::copy(row_, shares());
    }
    Positions kept = filters.min_p >= 1 ? ranker_.top(row_, 1)
                                        : ranker_.not_below(all_shares(), least_share(filters.p));
    if (filters.p < 1) ranker_.sort(row_, kept);
    const Scratch ordered(bytes(kFloat32, std::ssize(kept)));
    std::ranges::transform(kept, ordered.data<float>(), [&](auto i) { return shares()[i]; });
    std::copy_n(ordered.data<float>(), kept.size(), shares());
    return kept;
  }

  /// A probability below which no token passes `p`.
  float least_share(float p) const {
    const RankingTable& steps = table_.ranking;
    if (!(p < 1) || steps.sum_below(shares(), x_.columns, 0) != 0) return -kEndless;
    constexpr double kRounding = 1e-5;
    const double total = steps.sum_below(shares(), x_.columns, kEndless);
    return bracket(table_, all_shares(), total * (1 - kRounding) - p).low;
  }

  Positions without_unlikely(Positions kept, float min_p) const {
    float* const share = shares();
    const auto is_nan = [](float value) { return std::isnan(value); };
    if (std::any_of(share, share + kept.size(), is_nan)) return kept;
    const float highest = table_.softmax.highest({share, kFloat32}, std::ssize(kept));
    const float least = std::min(highest, highest * min_p);
    std::size_t count = 0;
    for (std::size_t i = 0; i < kept.size(); ++i) {
      kept[count] = kept[i];
      share[count] = share[i];
      count += share[i] < least ? 0 : 1;
    }
    return kept.first(count);
  }

  const KernelTable& table_;
  const Matrix& x_;
  Ranker ranker_;
  Scratch memory_;
  FloatSpan row_;
};

double sieve_cycles(const Matrix& x) { return 1000 + static_cast<double>(x.columns); }

template <class Element>
void copy_kept(const void* in, Positions kept, void* out) {
  const auto* const from = static_cast<const Element*>(in);
  for (const std::int32_t column : kept) static_cast<Element*>(out)[column] = from[column];
}

}  // namespace

void top_k_top_p(const Matrix& logits, const std::int64_t* k, const float* p, void* out,
                 const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const MutableMatrix y{out, logits.dtype, logits.rows, logits.columns};
  for_each_range(context, y.rows, sieve_cycles(y), [&](std::int64_t begin, std::int64_t end) {
    Sieve sieve(table, logits);
    for (std::int64_t row = begin; row < end; ++row) {
      sieve.read(row);
      const Positions kept =
          sieve.passing(k != nullptr ? k[row] : 0, p != nullptr ? p + row : nullptr);
      table.ranking.fill(y.dtype, -kEndless, y.columns, y.at(row, 0));
      const auto copy = y.dtype == kFloat32 ? copy_kept<float> : copy_kept<std::uint16_t>;
      copy(logits.at(row, 0), kept, y.at(row, 0));
    }
  });
}

void filter_tokens(const Matrix& x, bool of_logits, const TokenFilters* filters,
                   const std::function<void(const KeptTokens&)>& consume, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  for_each_range(context, x.rows, sieve_cycles(x), [&](std::int64_t begin, std::int64_t end) {
    Sieve sieve(table, x);
    for (std::int64_t row = begin; row < end; ++row) {
      const float* values = sieve.read(row);
      const Positions kept = sieve.likeliest(filters[row], of_logits);
      consume({row, kept, {sieve.shares(), kept.size()}, values});
    }
  });
}

}  // namespace foothill
