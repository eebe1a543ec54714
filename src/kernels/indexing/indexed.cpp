#include "kernels/indexing/indexed.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/table.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// Size is a constant for the small items, whose copies are then single moves.
template <class Size>
void take_items(Places<> places, Size size, const std::byte* in, std::byte* out, std::int64_t begin,
                std::int64_t end) {
  for (std::int64_t row = begin / places.count; row * places.count < end; ++row) {
    const std::int64_t* indices = places.indices + row * places.stride;
    const std::byte* from = in + row * places.length * size;
    std::byte* to = out + row * places.count * size;
    const std::int64_t last = smaller(places.count, end - row * places.count);
    for (std::int64_t i = larger(0, begin - row * places.count); i < last; ++i) {
      std::memcpy(to + i * size, from + indices[i] * size, size);
    }
  }
}

}  // namespace

template <class Index>
bool are_in_range(const Places<Index>& places, const Context& context) {
  std::atomic<bool> all = true;
  const std::int64_t count = (places.rows - 1) * places.stride + places.count;
  for_each_range(context, count, 1, [&](std::int64_t begin, std::int64_t end) {
    const auto is_outside = [limit =
                                 static_cast<std::uint64_t>(places.length)](std::int64_t index) {
      return static_cast<std::uint64_t>(index) >= limit;
    };
    if (std::any_of(places.indices + begin, places.indices + end, is_outside)) all = false;
  });
  return all;
}

void take(const Places<>& places, std::int64_t size, const void* in, void* out,
          const Context& context) {
  const auto* from = static_cast<const std::byte*>(in);
  auto* to = static_cast<std::byte*>(out);
  const double cycles = 1 + 0.2 * static_cast<double>(size);
  for_each_range(context, places.rows * places.count, cycles, [&](auto begin, auto end) {
    const auto take_as = [&](auto known) { take_items(places, known, from, to, begin, end); };
    if (size == 2) return take_as(std::integral_constant<std::int64_t, 2>{});
    if (size == 4) return take_as(std::integral_constant<std::int64_t, 4>{});
    take_as(size);
  });
}

void put(const Places<>& places, const std::uint16_t* in, std::uint16_t* out,
         const Context& context) {
  const auto cycles = static_cast<double>(2 * places.count);
  for_each_range(context, places.rows, cycles, [=](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t* indices = places.indices + row * places.stride;
      const std::uint16_t* from = in + row * places.count;
      std::uint16_t* to = out + row * places.length;
      for (std::int64_t i = 0; i < places.count; ++i) to[indices[i]] = from[i];
    }
  });
}

template <class Index>
void add_at(const Places<Index>& places, DType dtype, const void* in, void* out, bool is_new,
            const Context& context) {
  const auto convert = kernel_table(context.isa).convert;
  const Matrix terms{in, dtype, places.rows, places.count};
  const MutableMatrix totals{out, dtype, places.rows, places.length};
  const double cycles = 50 + static_cast<double>(4 * places.count + places.length) / 2;
  for_each_range(context, places.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    const Scratch memory(bytes(DType::kFloat32, places.length + places.count));
    float* const sums = memory.data<float>();
    float* const wide = sums + places.length;
    for (std::int64_t row = begin; row < end; ++row) {
      if (is_new) {
        std::memset(sums, 0, bytes(DType::kFloat32, places.length));
      } else {
        convert(totals.at(row, 0), dtype, sums, DType::kFloat32, places.length);
      }
      convert(terms.at(row, 0), dtype, wide, DType::kFloat32, places.count);
      const Index* indices = places.indices + row * places.stride;
      for (std::int64_t i = 0, count = places.count; i < count; ++i) sums[indices[i]] += wide[i];
      convert(sums, DType::kFloat32, totals.at(row, 0), dtype, places.length);
    }
  });
}

void add_rows(std::span<const std::int64_t> indices, const Matrix& in, float alpha,
              const MutableMatrix& out, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  std::vector<std::int64_t> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t row) { return std::pair(indices[row], row); });
  const auto index_at = [&](std::int64_t place) { return indices[order[place]]; };
  const auto cycles = static_cast<double>(40 + in.columns);
  // The rows that share an index all go to the thread that has the first of them.
  for_each_range(context, in.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    std::vector<WeightedRow> terms;
    for (std::int64_t first = begin; first < end; ++first) {
      const std::int64_t index = index_at(first);
      if (first != 0 && index_at(first - 1) == index) continue;
      std::byte* const total = out.at(index, 0);
      terms.assign({{total, 1}});
      for (std::int64_t i = first; i < in.rows && index_at(i) == index; ++i) {
        terms.push_back({in.at(order[i], 0), alpha});
      }
      if (terms.size() > 2) {
        table.element.mix(in.dtype, terms.data(), std::ssize(terms), total, in.columns);
        continue;
      }
      // One addition has a faster loop.
      const std::array<Tile, 3> operands{{{total, 0, 1},
                                          {const_cast<std::byte*>(in.at(order[first], 0)), 0, 1},
                                          {reinterpret_cast<std::byte*>(&alpha), 0, 0}}};
      table.tile.evaluate({1, in.columns}, Formula::kAdd, in.dtype, operands.data(), operands[0]);
    }
  });
}

template bool are_in_range(const Places<std::int32_t>&, const Context&);
template bool are_in_range(const Places<>&, const Context&);
template void add_at(const Places<std::int32_t>&, DType, const void*, void*, bool, const Context&);
template void add_at(const Places<>&, DType, const void*, void*, bool, const Context&);

}  // namespace foothill
