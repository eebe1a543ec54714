#include <cmath>
#include <cstring>

#include "fixtures.h"
#include "kernels/table.h"

namespace foothill::test {
namespace {

using enum DType;

FOOTHILL_TEST_ON_EVERY_TIER(Convert);

testing::AssertionResult converts(Isa isa, const Buffer& in, DType to) {
  const std::int64_t count = in.view().columns;
  const Buffer out(to, 1, count);
  kernel_table(isa).convert(in.view().data, in.view().dtype, out.view().data, to, count);
  for (std::int64_t i = 0; i < count; ++i) {
    const double wanted = rounded(to, rounded(kFloat32, in.get(0, i)));
    const double got = out.get(0, i);
    if (std::isnan(got) && std::isnan(wanted)) continue;
    if (got == wanted && std::signbit(got) == std::signbit(wanted)) continue;
    return testing::AssertionFailure() << in.get(0, i) << " from " << name(in.view().dtype)
                                       << " became " << got << " in " << name(to);
  }
  return testing::AssertionSuccess();
}

TEST_P(Convert, EveryCodeAndEveryRoundingBoundaryOf16Bits) {
  constexpr std::int64_t kCodes = 65536;
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const Buffer codes(dtype, 1, kCodes);
    for (std::int64_t code = 0; code < kCodes; ++code)
      std::memcpy(codes.view().at(0, code), &code, 2);
    EXPECT_TRUE(converts(GetParam(), codes, kFloat32));

    Buffer boundaries(kFloat32, 1, 3 * kCodes);
    for (std::int64_t code = 0; code < kCodes; ++code) {
      const double value = codes.get(0, code);
      double next = codes.get(0, (code + 1) % kCodes);
      if (std::isinf(next)) next = 2 * value - codes.get(0, code - 1);
      const auto middle = static_cast<float>((value + next) / 2);
      boundaries.set(0, 3 * code, middle);
      boundaries.set(0, 3 * code + 1, std::nextafter(middle, -INFINITY));
      boundaries.set(0, 3 * code + 2, std::nextafter(middle, INFINITY));
    }
    EXPECT_TRUE(converts(GetParam(), boundaries, dtype));
  }
}

TEST_P(Convert, IntegersRoundToEvenAndSaturate) {
  const double values[] = {0.5,  1.5,     -2.5,   7.5,  -8.5,     127.5,
                           -129, 8388609, 0x1p31, -3e9, INFINITY, NAN};
  Buffer in(kFloat32, 1, std::ssize(values));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) in.set(0, i, values[i]);
  for (const DType to : {kInt4, kInt8, kInt32}) EXPECT_TRUE(converts(GetParam(), in, to));
}

TEST_P(Convert, AnyPairOfTypesAtRaggedLengths) {
  for (const DType from : {kInt4, kInt8, kInt32, kFloat16, kBFloat16, kFloat32}) {
    for (const DType to : {kInt4, kInt8, kInt32, kFloat16, kBFloat16, kFloat32}) {
      for (const std::int64_t count : {1, 15, 1041}) {
        const double limit = from == kInt4 ? 8 : 150;
        EXPECT_TRUE(converts(GetParam(), Buffer(from, 1, count).fill(random, -limit, limit), to));
      }
    }
  }
}

}  // namespace
}  // namespace foothill::test
