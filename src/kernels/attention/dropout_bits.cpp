#include <array>

#include "kernels/attention/attention.h"
#include "kernels/table.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {

void write_dropout_bits(const Dropout& dropout, std::uint8_t* out, std::int64_t count,
                        const Context& context) {
  constexpr std::int64_t kChunk = 128;
  const AttentionTable& table = kernel_table(context.isa).attention;
  for_each_range(context, count, 16, [&](std::int64_t begin, std::int64_t end) {
    std::array<float, 8 * kChunk> factors;
    for (std::int64_t first = begin; first < end; first += kChunk) {
      const std::int64_t length = smaller(end - first, kChunk);
      table.keep_factors(dropout, 8 * first, 8 * length, factors.data());
      for (std::int64_t i = 0; i < length; ++i) {
        unsigned byte = 0;
        for (int bit = 0; bit < 8; ++bit) byte |= unsigned{factors[8 * i + bit] > 0} << bit;
        out[first + i] = byte;
      }
    }
  });
}

}  // namespace foothill
