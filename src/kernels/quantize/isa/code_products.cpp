// Up to four rows by quantised weights. Unpacking is most of the work, so each code goes straight
// from a register into the sums, and the scales apply to those.

#include "kernels/quantize/isa/unpack.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// Dot products of all rows with kColumns columns. Past the edge, the last column is read again.
template <Code kCode, int kRows, int kColumns>
FOOTHILL_INLINE void dot_codes(const WeightBlock& block, std::int64_t column) {
  const std::byte* codes[kColumns];
  std::int64_t factors[kColumns];
  FOOTHILL_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    const std::int64_t read = smaller(column + c, block.columns - 1);
    codes[c] = block.codes + read * block.stride;
    factors[c] = read * block.column_stride;
  }
  const std::int64_t ahead = (block.stride < 1024 ? 32 : 8) * block.stride;
  Floats totals[kRows][kColumns] = {};
  const auto add_group = [&](std::int64_t group, std::int64_t begin,
                             std::int64_t end) __attribute__((always_inline)) {
    Floats sums[kRows][kColumns] = {};
    if (block.offsets != nullptr && (group > 0 || block.skipped == 0)) {
      const float* offsets = block.offsets + group * block.group_stride;
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i) {
        sums[i / kColumns][i % kColumns] = splat(offsets[factors[i % kColumns]]) *
                                           (block.left_sums[group * kRows + i / kColumns] / kLanes);
      }
    }
    for (std::int64_t step = begin; step < end; step += kRunCodes) {
      const std::int64_t offset = step * traits(kCode).bits >> 3;
      FOOTHILL_UNROLL
      for (int c = 0; c < kColumns; c += 2) {
        prefetch<2>(codes[c] + offset, ahead);
        prefetch<2>(codes[c + 1] + offset, ahead);
        FOOTHILL_UNROLL
        for (int v = 0; v < kRunVectors; ++v) {
          const Floats pair[] = {unpack<kCode>(codes[c] + offset, v),
                                 unpack<kCode>(codes[c + 1] + offset, v)};
          FOOTHILL_UNROLL
          for (int r = 0; r < kRows; ++r) {
            auto left = load<Floats>(block.left + r * block.left_stride + step + v * kLanes);
            if constexpr (kRows > 2) pin(left);
            FOOTHILL_UNROLL
            for (int i = 0; i < 2; ++i) {
              sums[r][c + i] = multiply_add(left, pair[i], sums[r][c + i]);
              pin(sums[r][c + i]);
            }
          }
        }
      }
    }
    const float* scales = block.scales + group * block.group_stride;
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      Floats& total = totals[i % kRows][i / kRows];
      total = multiply_add(sums[i % kRows][i / kRows], splat(scales[factors[i / kRows]]), total);
    }
  };
  for_each_group(block, 0, block.depth, add_group);
  add_dots(block, totals, 0, column);
}

template <Code kCode, int kRows>
[[gnu::noinline]] void multiply_codes_along(const WeightBlock block) {
  constexpr int kColumns = kRows <= 2 || kManyRegisters ? 4 : 2;
  for (std::int64_t column = 0; column < block.columns; column += kColumns) {
    dot_codes<kCode, kRows, kColumns>(block, column);
  }
}

/// Steps that one pass over the sums takes. More would evict each other from L1, whose eight ways
/// they share when their stride is a power of two.
constexpr std::int64_t kPassDepth = 8;

/// Adds a few steps of one group, for kVectors vectors of a run from vector kFirst on.
template <Code kCode, int kRows, int kFirst, int kVectors>
FOOTHILL_INLINE void add_steps(const WeightBlock& block, std::int64_t group, std::int64_t begin,
                               std::int64_t end, std::int64_t column, bool starts_group) {
  const std::int64_t factor = group * block.group_stride + column + kFirst * kLanes;
  Floats sums[kRows][kVectors] = {};
  if (starts_group && block.offsets != nullptr) {
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] =
          load<Floats>(block.offsets + factor + i % kVectors * kLanes) *
          block.left_sums[group * kRows + i / kVectors];
    }
  }
  const std::byte* run = block.codes + begin * block.stride + (column * traits(kCode).bits >> 3);
  const std::int64_t ahead = (block.stride < 1024 ? 4 : 1) * kPassDepth * block.stride;
  for (std::int64_t step = begin; step < end; ++step, run += block.stride) {
    if constexpr (kFirst == 0) prefetch<2>(run, ahead);
    Floats values[kVectors];
    FOOTHILL_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = unpack<kCode>(run, kFirst + v);
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats left = splat(block.left[r * block.left_stride + step]);
      FOOTHILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add(left, values[v], sums[r][v]);
        pin(sums[r][v]);
      }
    }
  }
  FOOTHILL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const auto scale = load<Floats>(block.scales + factor + v * kLanes);
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* total = block.sums + r * block.sums_stride + column + (kFirst + v) * kLanes;
      store(total, multiply_add(sums[r][v], scale, load<Floats>(total)));
    }
  }
  if constexpr (kFirst + kVectors < kRunVectors) {
    add_steps<kCode, kRows, kFirst + kVectors, kVectors>(block, group, begin, end, column,
                                                         starts_group);
  }
}

template <Code kCode, int kRows>
[[gnu::noinline]] void multiply_codes_across(const WeightBlock block) {
  constexpr int kVectors = smaller(kRunVectors, kRows <= 2 || kManyRegisters ? 4 : 2);
  const auto add_group = [&](std::int64_t group, std::int64_t begin,
                             std::int64_t end) __attribute__((always_inline)) {
    for (std::int64_t step = begin; step < end; step += kPassDepth) {
      const bool starts_group = step == begin && (group > 0 || block.skipped == 0);
      for (std::int64_t column = 0; column < block.columns; column += kRunCodes) {
        add_steps<kCode, kRows, 0, kVectors>(block, group, step, smaller(step + kPassDepth, end),
                                             column, starts_group);
      }
    }
  };
  for_each_group(block, 0, block.depth, add_group);
}

void multiply_codes(const WeightBlock& block) {
  using enum Code;
  with_constant<kInt8, kInt4, kE4M3, kE5M2, kE2M1>(block.code, [&]<Code kCode> {
    with_constant<1, 2, 3, 4>(block.rows, [&]<int kRows> {
      (block.along ? multiply_codes_along<kCode, kRows>
                   : multiply_codes_across<kCode, kRows>)(block);
    });
  });
}

template <int kFirst>
struct NibbleRule {
  static constexpr int source(int lane) { return nibble_at(kFirst + lane); }
};

void shuffle_runs(Code code, float* values, std::int64_t count) {
  if (traits(code).bits != 4 || kVectorBytes == 16) return;
  for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
    const auto a = load<Words>(values + i);
    const auto b = load<Words>(values + i + kLanes);
    store(values + i, shuffle<std::uint32_t, NibbleRule<0>>(a, b));
    store(values + i + kLanes, shuffle<std::uint32_t, NibbleRule<kLanes>>(a, b));
  }
}

}  // namespace

void install_code_products(KernelTable& table) {
  table.weights.shuffle = shuffle_runs;
  table.weights.multiply_codes = multiply_codes;
}

}  // namespace foothill::FOOTHILL_TARGET
