// The Python tests hold the quantisers to their definitions. These hold each tier to the portable
// one, bit for bit, in buffers that end at a page which cannot be read.

#include "kernels/quantize/quantize.h"

#include <array>
#include <cmath>
#include <cstring>
#include <string>

#include "fixtures.h"
#include "kernels/quantize/groupwise_matmul.h"
#include "kernels/quantize/scaled_matmul.h"

namespace foothill::test {
namespace {

using enum Code;

FOOTHILL_TEST_ON_EVERY_TIER(Quantize);

const Context kPortable{Isa::kPortable};
constexpr std::array kCodes{kInt4, kInt8, kUInt8, kInt32, kE4M3, kE5M2, kHiFloat8, kE2M1, kE1M2};

Buffer bytes_for(Code code, std::int64_t rows, std::int64_t columns) {
  return {DType::kInt8, rows, Codes{nullptr, code, rows, columns}.row_bytes};
}

TEST_P(Quantize, EncodesLikeThePortableTier) {
  // Each float32 with five bits of fraction, which include all ties, and its two neighbours.
  constexpr std::int64_t kCount = 3 * (1 << 14) - 1;
  const Buffer x(DType::kFloat32, 1, kCount);
  for (std::uint32_t i = 0; i < kCount; ++i) {
    const std::uint32_t word = (i / 3 << 18) + i % 3 - 1;
    std::memcpy(x.view().at(0, i), &word, sizeof word);
  }
  for (const Code code : kCodes) {
    for (const Rounding rounding : {Rounding::kNearestEven, Rounding::kNearestAway, Rounding::kDown,
                                    Rounding::kOverflowing}) {
      const auto encoded = [&](const Context& where) {
        const Buffer y = bytes_for(code, 1, kCount);
        quantize({x.view()}, {.rounding = rounding}, {y.view().data, code, 1, kCount}, where);
        return std::string(y.raw());
      };
      EXPECT_TRUE(encoded(context()) == encoded(kPortable)) << static_cast<int>(code);
    }
  }
}

TEST_P(Quantize, DecodesLikeThePortableTier) {
  constexpr std::int64_t kCount = 1035;
  for (int number = 0; number <= static_cast<int>(kE8M0); ++number) {
    const auto code = static_cast<Code>(number);
    Buffer x = bytes_for(code, 1, kCount);
    for (std::int64_t i = 0; i < x.view().columns; ++i) x.set(0, i, static_cast<std::int8_t>(i));
    const auto decoded = [&](const Context& where) {
      const Buffer y(DType::kFloat32, 1, kCount);
      dequantize({x.view().data, code, 1, kCount}, {}, y.view(), where);
      return std::string(y.raw());
    };
    EXPECT_TRUE(decoded(context()) == decoded(kPortable)) << number;
  }
}

TEST_P(Quantize, MeasuresRaggedBlocksLikeThePortableTier) {
  constexpr std::int64_t kRows = 5;
  for (const std::int64_t columns : {1, 37, 4115}) {
    Buffer x(DType::kBFloat16, kRows, columns);
    x.fill(random, -9, -1);
    for (const BlockShape block : {BlockShape{1, 16}, {3, 1}, {2, 32}, {1, columns}}) {
      for (const bool asymmetric : {false, true}) {
        const auto quantized = [&](const Context& where) {
          const Buffer y = bytes_for(kE2M1, kRows, columns);
          const BlockQuantization how{block, [](const MeasuredBlocks&) {}, true, asymmetric};
          quantize_blocks({x.view()}, how, {y.view().data, kE2M1, kRows, columns}, where);
          return std::string(y.raw());
        };
        EXPECT_TRUE(quantized(context()) == quantized(kPortable)) << columns;
      }
    }
  }
}

TEST_P(Quantize, MultipliesByGroup) {
  constexpr std::int64_t kM = 3, kK = 70, kN = 38, kDepth = 32;
  Buffer a(DType::kInt8, kM, kK), b(DType::kInt4, kK, kN), factors(DType::kFloat32, 3, kN);
  a.fill(random, -128, 127);
  b.fill(random, -8, 7);
  factors.fill(random, -1, 1);
  const Grid grid{static_cast<const float*>(factors.view().data), kN, 1, {kDepth, 1}};
  const Buffer out(DType::kFloat32, kM, kN);
  groupwise_matmul(a.view(), b.view(),
                   {.depth = kDepth, .left_zero = 8, .right_zero = grid, .right_scale = grid},
                   out.view(), context());
  for (std::int64_t i = 0; i < kM; ++i) {
    for (std::int64_t j = 0; j < kN; ++j) {
      double sum = 0, size = 0;
      for (std::int64_t p = 0; p < kK; ++p) {
        const double factor = factors.get(p / kDepth, j);
        const double term = (a.get(i, p) - 8) * (b.get(p, j) - factor) * factor;
        sum += term;
        size += std::abs(term);
      }
      EXPECT_NEAR(out.get(i, j), sum, 1e-6 * size);
    }
  }
}

TEST_P(Quantize, MultipliesCodesAsItDecodesThem) {
  constexpr std::int64_t kM = 7, kK = 70, kN = 37;
  Buffer a(DType::kInt8, kM, kK), b(DType::kInt4, kN, kK), scales(DType::kFloat32, kN, 3);
  a.fill(random, -128, 127);
  b.fill(random, -8, 7);
  scales.fill(random, -1, 1);
  const Buffer out(DType::kFloat32, kM, kN);
  decoding_matmul(
      {{a.data(), kInt8, kM, kK}},
      ScaledCodes{{b.data(), kInt4, kN, kK}, {scales.data<float>(), 3, 1, {1, 32}}, true}.weights(),
      DType::kFloat32, out.view(), {}, context());
  std::vector<double> sums(kM * kN);
  for (std::int64_t i = 0; i < kM * kN; ++i) {
    for (std::int64_t p = 0; p < kK; ++p) {
      sums[i] += a.get(i / kN, p) * b.get(i % kN, p) * scales.get(i % kN, p / 32);
    }
  }
  EXPECT_TRUE(near(out, sums, 0, 2e-3));
}

}  // namespace
}  // namespace foothill::test
