// The two products of a decoding step. Heads are narrow and keys are many, so these read each row
// of the cache once, in order, and keep every sum in a register until it is complete.

#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

constexpr int kQueriesTogether = 4;
constexpr int kKeysAhead = 32;

/// Some rows of a product with keys or values.
struct CacheProduct {
  const std::byte* left;
  std::int64_t left_stride;
  const std::byte* cache;
  std::int64_t cache_stride;
  std::int64_t keys;
  std::int64_t width;
  Sums sums;
};

/// Fetches the row that lies kKeysAhead after `row`, also in the next block.
template <DType kType>
FOOTHILL_INLINE void fetch_later_row(const CacheProduct& job, const std::byte* row) {
  for (std::int64_t i = 0; i < job.width * (bits(kType) / 8); i += kLineBytes) {
    prefetch<2>(row + i, kKeysAhead * job.cache_stride);
  }
}

template <DType kType, int kRows>
[[gnu::noinline]] void score_keys(const CacheProduct job) {
  constexpr int kKeys = smaller(kRows == 1 ? 8 : kRows == 2 || kLanes == 16 ? 4 : 2, kLanes);
  for (std::int64_t first = 0; first < job.keys; first += kLanes) {
    Floats dots[kRows][kLanes];
    for (int key = 0; key < kLanes; key += kKeys) {
      // Past the end, the last key is read again and its scores are never used.
      const std::byte* keys[kKeys];
      FOOTHILL_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        keys[k] = job.cache + smaller(first + key + k, job.keys - 1) * job.cache_stride;
        fetch_later_row<kType>(job, keys[k]);
      }
      Floats sums[kRows][kKeys] = {};
      for (std::int64_t i = 0; i < job.width; i += kLanes) {
        Floats queries[kRows];
        FOOTHILL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          queries[r] = load<Floats>(job.left + r * job.left_stride + i * kWordBytes);
          pin(queries[r]);
        }
        FOOTHILL_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          const Floats part = load_floats<kType>(keys[k] + i * (bits(kType) / 8));
          FOOTHILL_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][k] = multiply_add(queries[r], part, sums[r][k]);
        }
      }
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * kKeys; ++i) {
        dots[i / kKeys][key + i % kKeys] = sums[i / kKeys][i % kKeys];
      }
    }
    FOOTHILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(job.sums.data + r * job.sums.stride + first * kWordBytes, reduce_each(dots[r], kAdd));
    }
  }
}

/// Adds keys `begin` to `end` to the columns from `column` on, kVectors at a time and then fewer.
template <DType kType, int kRows, int kVectors>
FOOTHILL_INLINE void add_value_columns(const CacheProduct& job, std::int64_t begin,
                                       std::int64_t end, std::int64_t column) {
  constexpr int kSize = bits(kType) / 8;
  for (; column + kVectors * kLanes <= job.width; column += kVectors * kLanes) {
    const auto address = [&](int i) {
      return job.sums.data + i / kVectors * job.sums.stride +
             (column + i % kVectors * kLanes) * kWordBytes;
    };
    Floats sums[kRows][kVectors] = {};
    const std::byte* row = job.cache + begin * job.cache_stride + column * kSize;
    for (std::int64_t key = begin; key < end; ++key, row += job.cache_stride) {
      Floats values[kVectors];
      FOOTHILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * kSize % kLineBytes == 0) {
          prefetch<2>(row + v * kLanes * kSize, kKeysAhead * job.cache_stride);
        }
        values[v] = load_floats<kType>(row + v * kLanes * kSize);
      }
      FOOTHILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(load<float>(job.left + r * job.left_stride + key * kWordBytes));
        FOOTHILL_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(weight, values[v], sums[r][v]);
      }
    }
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(address(i), load<Floats>(address(i)) + sums[i / kVectors][i % kVectors]);
    }
  }
  if constexpr (kVectors > 1) {
    add_value_columns<kType, kRows, (kVectors + 1) / 2>(job, begin, end, column);
  }
}

template <DType kType, int kRows>
[[gnu::noinline]] void add_values(const CacheProduct job) {
  constexpr int kVectors = kRows == 1 ? 8 : kRows == 2 || kLanes == 16 ? 4 : kRows == 3 ? 3 : 2;
  // So few rows stay in L1 between the passes over their columns, whatever their stride.
  const std::int64_t together = job.cache_stride % 1024 == 0 ? 8 : 32;
  for (std::int64_t key = 0; key < job.keys; key += together) {
    add_value_columns<kType, kRows, kVectors>(job, key, smaller(key + together, job.keys), 0);
  }
}

/// `cache` has a row for each key.
template <bool kScores>
void multiply_by_cache(Panels left, const Matrix& cache, const Sums& sums) {
  CacheProduct job{left.data,
                   left.stride,
                   static_cast<const std::byte*>(cache.data),
                   bytes(cache.dtype, cache.row_stride),
                   cache.rows,
                   cache.columns,
                   sums};
  for (std::int64_t row = 0; row < sums.rows; row += kQueriesTogether) {
    with_float_type(cache.dtype, [&]<DType kType> {
      with_constant<1, 2, 3, 4>(smaller(sums.rows - row, kQueriesTogether), [&]<int kRows> {
        if constexpr (kScores) {
          score_keys<kType, kRows>(job);
        } else {
          add_values<kType, kRows>(job);
        }
      });
    });
    job.left += kQueriesTogether * left.stride;
    job.sums.data += kQueriesTogether * sums.stride;
  }
}

}  // namespace

void install_few_queries(KernelTable& table) {
  table.attention.lanes = kLanes;
  table.attention.score_keys = multiply_by_cache<true>;
  table.attention.add_values = multiply_by_cache<false>;
}

}  // namespace foothill::FOOTHILL_TARGET
