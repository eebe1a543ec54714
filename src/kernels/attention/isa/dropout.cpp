// A dropout bit is a hash of the seed, the offset and its own index. Any tile can so be made on its
// own, in either pass and on any tier, and no mask of every score is ever stored.

#include "kernels/attention/attention.h"
#include "kernels/simd/elements.h"
#include "kernels/table.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

/// SplitMix64's output function.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

/// MurmurHash3's final step with one round more, and a key before and in the middle.
FOOTHILL_INLINE Words hash(Words index, std::uint64_t key) {
  Words x = (index ^ static_cast<std::uint32_t>(key)) * 0x9E3779B1;
  x = ((x ^ x >> 16) + static_cast<std::uint32_t>(key >> 32)) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

void expand_bits(const std::uint8_t* bits, std::int64_t first, std::int64_t length, float factor,
                 float* out) {
  const Words lane_bits = 1U << as<Words>(lane_indices());
  for_each_vector(length, [&](std::int64_t i, auto count) {
    const std::int64_t bit = first + i;
    std::uint32_t window = 0;
    for (std::int64_t byte = (bit + count - 1) / 8; byte >= bit / 8; --byte) {
      window = window << 8 | bits[byte];
    }
    const Ints kept = (lane_bits & window >> bit % 8) != 0;
    store_floats<DType::kFloat32>(out, i, count, kept ? splat(factor) : Floats{});
  });
}

void keep_factors(const Dropout& dropout, std::int64_t first, std::int64_t length, float* out) {
  const float factor = 1 / dropout.keep;
  if (dropout.bits != nullptr) return expand_bits(dropout.bits, first, length, factor, out);

  constexpr std::int64_t kRun = std::int64_t{1} << 32;  // Indices that share a key.
  const std::uint64_t stream = mix(mix(dropout.seed + 0x9E3779B97F4A7C15) + dropout.offset);
  const auto threshold = static_cast<std::int32_t>(dropout.keep * 0x1p30F);
  while (length > 0) {
    const std::uint64_t key = mix(stream + first / kRun);
    const std::int64_t run = smaller(length, kRun - first % kRun);
    for_each_vector(run, [&](std::int64_t i, auto count) {
      const Words index = as<Words>(lane_indices()) + static_cast<std::uint32_t>(first + i);
      const Ints kept = as<Ints>(hash(index, key) >> 2) < threshold;
      store_floats<DType::kFloat32>(out, i, count, kept ? splat(factor) : Floats{});
    });
    first += run;
    length -= run;
    out += run;
  }
}

}  // namespace

void install_dropout(KernelTable& table) { table.attention.keep_factors = keep_factors; }

}  // namespace foothill::FOOTHILL_TARGET
