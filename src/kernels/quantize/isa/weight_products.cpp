// Any number of rows by quantised weights. A piece of the weights is decoded into L1, as it lies
// and as float32, and every row passes over it.

#include "kernels/gemm/isa/fetcher.h"
#include "kernels/quantize/isa/rounding.h"
#include "kernels/quantize/isa/unpack.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// Turns vectors of unpacked codes into weights.
template <Code kCode, WeightRounding kRounding, bool kOffsets>
class Scaler {
 public:
  Scaler() = default;
  FOOTHILL_INLINE Scaler(Floats scale, Floats offset, float splitter)
      : scale_(scale), offset_(offset) {
    if constexpr (kRounding == WeightRounding::kSplit) {
      scale_ = scale * ((splitter + 1) * unpacked_unit(kCode));
      excess_ = scale * (-splitter * unpacked_unit(kCode));
    }
  }

  FOOTHILL_INLINE Floats operator()(Floats x) const {
    if constexpr (kOffsets) x += offset_;
    if constexpr (kRounding == WeightRounding::kSplit) {
      // Veltkamp's split. The weight w has so few bits that w * splitter is exact and even, so
      // adding it to w rounds w to the nearest even, and subtracting it again is exact.
      return multiply_add(x, excess_, x * scale_);
    } else {
      if constexpr (unpacked_unit(kCode) != 1) x *= unpacked_unit(kCode);
      if constexpr (kRounding == WeightRounding::kNone) return x * scale_;
      constexpr DType kType =
          kRounding == WeightRounding::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
      return rounded_to<kType>((kOffsets ? rounded_to<kType>(x) : x) * scale_);
    }
  }

 private:
  Floats scale_{};
  Floats offset_{};
  Floats excess_{};
};

// Contiguous depth: dot products.

constexpr int kPieceColumns = 6;
constexpr int kPieceRows = kManyRegisters ? 4 : 2;

/// Writes steps `begin` to `end` of kPieceColumns columns, kAlongDepth floats apart. Past the edge,
/// the last column is read again.
template <Code kCode, WeightRounding kRounding, bool kOffsets>
void decode_along(const WeightBlock& shared, std::int64_t column, std::int64_t begin,
                  std::int64_t end, float* out) {
  const WeightBlock block = shared;  // No store can change a copy.
  const std::int64_t ahead = (block.stride < 1024 ? 4 : 2) * kPieceColumns * block.stride;
  for (int c = 0; c < kPieceColumns; ++c) {
    const std::int64_t read = smaller(column + c, block.columns - 1);
    const std::byte* run = block.codes + read * block.stride + (begin * traits(kCode).bits >> 3);
    float* target = out + c * kAlongDepth;
    const auto decode = [&](std::int64_t group, std::int64_t from,
                            std::int64_t to) __attribute__((always_inline)) {
      const std::int64_t factor = group * block.group_stride + read * block.column_stride;
      const Scaler<kCode, kRounding, kOffsets> scale(
          splat(block.scales[factor]), splat(kOffsets ? block.offsets[factor] : 0), block.splitter);
      for (; from < to; from += kRunCodes, run += kRunBytes<kCode>, target += kRunCodes) {
        prefetch<2>(run, ahead);
        Floats values[kRunVectors];
        FOOTHILL_UNROLL
        for (int v = 0; v < kRunVectors; ++v) values[v] = unpack<kCode>(run, v);
        FOOTHILL_UNROLL
        for (int v = 0; v < kRunVectors; ++v) store(target + v * kLanes, scale(values[v]));
      }
    };
    for_each_group(block, begin, end, decode);
  }
}

template <int kRows>
[[gnu::noinline]] void dot_piece(const WeightBlock& block, const float* weights, std::int64_t row,
                                 std::int64_t column, std::int64_t begin, std::int64_t depth) {
  const std::int64_t stride = block.left_stride;
  const float* left = block.left + row * stride + begin;
  Floats sums[kRows][kPieceColumns] = {};
  for (const float* end = weights + depth; weights < end;
       weights += kLineWords, left += kLineWords) {
    FOOTHILL_UNROLL
    for (int step = 0; step < kLineWords; step += kLanes) {
      Floats factors[kRows];
      FOOTHILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        factors[r] = load<Floats>(left + r * stride + step);
        pin(factors[r]);
      }
      FOOTHILL_UNROLL
      for (int c = 0; c < kPieceColumns; ++c) {
        auto weight = load<Floats>(weights + c * kAlongDepth + step);
        if constexpr (kRows > 1) pin(weight);
        FOOTHILL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][c] = multiply_add(factors[r], weight, sums[r][c]);
          pin(sums[r][c]);
        }
      }
    }
  }
  add_dots(block, sums, row, column);
}

void multiply_weights_along(
    const WeightBlock& block,
    decltype(&decode_along<Code::kInt8, WeightRounding::kNone, false>) decode) {
  alignas(kLineBytes) float weights[kPieceColumns * kAlongDepth];
  for (std::int64_t column = 0; column < block.columns; column += kPieceColumns) {
    for (std::int64_t begin = 0; begin < block.depth; begin += kAlongDepth) {
      const std::int64_t depth = smaller(block.depth - begin, kAlongDepth);
      decode(block, column, begin, begin + depth, weights);
      for (std::int64_t row = 0; row < block.rows; row += kPieceRows) {
        with_constant<1, 2, 3, 4>(smaller(block.rows - row, kPieceRows), [&]<int kRows> {
          if constexpr (kRows <= kPieceRows)
            dot_piece<kRows>(block, weights, row, column, begin, depth);
        });
      }
    }
  }
}

// Contiguous columns: outer products.

/// Writes the run that starts at `column` for every step, one after another.
template <Code kCode, WeightRounding kRounding, bool kOffsets>
void decode_across(const WeightBlock& shared, std::int64_t column, float* out) {
  const WeightBlock block = shared;
  const std::byte* run = block.codes + (column * traits(kCode).bits >> 3);
  const auto decode = [&](std::int64_t group, std::int64_t from,
                          std::int64_t to) __attribute__((always_inline)) {
    Scaler<kCode, kRounding, kOffsets> scales[kRunVectors];
    FOOTHILL_UNROLL
    for (int v = 0; v < kRunVectors; ++v) {
      const std::int64_t factor = group * block.group_stride + column + v * kLanes;
      scales[v] = {load<Floats>(block.scales + factor),
                   kOffsets ? load<Floats>(block.offsets + factor) : Floats{}, block.splitter};
    }
    for (; from < to; ++from, run += block.stride, out += kRunCodes) {
      Floats values[kRunVectors];
      FOOTHILL_UNROLL
      for (int v = 0; v < kRunVectors; ++v) values[v] = unpack<kCode>(run, v);
      FOOTHILL_UNROLL
      for (int v = 0; v < kRunVectors; ++v) store(out + v * kLanes, scales[v](values[v]));
    }
  };
  for_each_group(block, 0, block.depth, decode);
}

constexpr int kOuterRows = 6;

template <int kRows>
[[gnu::noinline]] void multiply_piece(const WeightBlock& block, const float* weights,
                                      std::int64_t row, std::int64_t column, Fetcher& fetcher) {
  constexpr int kVectors = smaller(kRunVectors, kRows <= 2 || kManyRegisters ? 4 : 2);
  const std::int64_t stride = block.left_stride;
  const std::int64_t depth = block.depth;
  const float* left = block.left + row * stride;
  for (int first = 0; first < kRunCodes; first += kVectors * kLanes) {
    fetcher.step();
    Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (std::int64_t step = 0; step < depth; ++step) {
      Floats values[kVectors];
      FOOTHILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load<Floats>(weights + step * kRunCodes + first + v * kLanes);
        pin(values[v]);
      }
      FOOTHILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats factor = splat(left[r * stride + step]);
        FOOTHILL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
          pin(sums[r][v]);
        }
      }
    }
    float* totals = block.sums + row * block.sums_stride + column + first;
    const std::int64_t totals_stride = block.sums_stride;
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      float* total = totals + i / kVectors * totals_stride + i % kVectors * kLanes;
      store(total, load<Floats>(total) + sums[i / kVectors][i % kVectors]);
    }
  }
}

void multiply_weights_across(
    const WeightBlock& block,
    decltype(&decode_across<Code::kInt8, WeightRounding::kNone, false>) decode) {
  alignas(kLineBytes) float weights[kAcrossDepth * kRunCodes];
  // Tiles of nearly one height: a last row or two on their own would wait for their sums.
  const std::int64_t tiles = ceil_div(block.rows, kOuterRows);
  const std::int64_t height = block.rows / tiles;
  const std::int64_t taller = block.rows % tiles;
  Fetcher fetcher(block.next.rows > 0 ? block.next : Matrix{},
                  (tiles + 1) * (block.columns / kRunCodes));
  for (std::int64_t column = 0; column < block.columns; column += kRunCodes) {
    fetcher.step();
    decode(block, column, weights);
    for (std::int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      with_constant<6, 5, 4, 3, 2, 1>(height + (tile < taller ? 1 : 0), [&]<int kRows> {
        multiply_piece<kRows>(block, weights, row, column, fetcher);
        row += kRows;
      });
    }
  }
}

template <Code kCode, WeightRounding kRounding, bool kOffsets>
void multiply_weights_as(const WeightBlock& block) {
  if (block.along) return multiply_weights_along(block, decode_along<kCode, kRounding, kOffsets>);
  multiply_weights_across(block, decode_across<kCode, kRounding, kOffsets>);
}

void multiply_weights(const WeightBlock& block) {
  using enum Code;
  using enum WeightRounding;
  with_constant<kInt8, kInt4, kE4M3, kE5M2, kHiFloat8, kE2M1>(block.code, [&]<Code kCode> {
    with_constant<kNone, kFloat16, kBFloat16, kSplit>(block.rounding, [&]<WeightRounding kHow> {
      if constexpr (is_integer(kCode) && kHow != kNone) {
        if (block.offsets != nullptr) return multiply_weights_as<kCode, kHow, true>(block);
      }
      multiply_weights_as<kCode, kHow, false>(block);
    });
  });
}

}  // namespace

void install_weight_products(KernelTable& table) {
  table.weights.multiply_weights = multiply_weights;
}

}  // namespace foothill::FOOTHILL_TARGET
