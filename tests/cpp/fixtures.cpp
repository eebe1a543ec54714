#include "fixtures.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <future>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace foothill::test {
namespace {

struct FloatFormat {
  int fraction_bits;
  int exponent_bits;
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

FloatFormat format_of(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 5};
  return {dtype == DType::kBFloat16 ? 7 : 23, 8};
}

bool is_integer(DType dtype) {
  return dtype == DType::kInt4 || dtype == DType::kInt8 || dtype == DType::kInt32;
}

// Calls of ldexp and ilogb would be a large part of a run on an emulator.
double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}
int exponent_of(double value) {
  return static_cast<int>(std::bit_cast<std::uint64_t>(value) >> 52 & 2047) - 1023;
}

double decode(DType dtype, std::uint32_t code) {
  const int unused = 32 - bits(dtype);
  if (is_integer(dtype)) return static_cast<std::int32_t>(code << unused) >> unused;
  const FloatFormat format = format_of(dtype);
  const double fraction = code & ((1U << format.fraction_bits) - 1);
  const int exponent = static_cast<int>(code >> format.fraction_bits) & (2 * format.bias() + 1);
  const double sign = (code << unused >> 31) != 0 ? -1 : 1;
  if (exponent == 2 * format.bias() + 1) return fraction == 0 ? sign * INFINITY : NAN;
  const double leading = exponent == 0 ? 0 : 1 << format.fraction_bits;
  return sign * (leading + fraction) *
         power_of_two(std::max(exponent, 1) - format.bias() - format.fraction_bits);
}

std::uint32_t encode(DType dtype, double value) {
  if (is_integer(dtype)) {
    const double limit = power_of_two(bits(dtype) - 1);
    if (std::isnan(value)) return 0;
    return static_cast<std::int32_t>(std::clamp(std::nearbyint(value), -limit, limit - 1));
  }
  const FloatFormat format = format_of(dtype);
  const std::uint32_t sign = std::signbit(value) ? 1U << (bits(dtype) - 1) : 0;
  const std::uint32_t infinity = (2U * format.bias() + 1) << format.fraction_bits;
  if (std::isnan(value)) return infinity | 1U << (format.fraction_bits - 1);
  const int exponent = std::max(exponent_of(value), 1 - format.bias());
  if (exponent > format.bias()) return sign | infinity;
  const auto steps = static_cast<std::uint32_t>(
      std::nearbyint(std::abs(value) * power_of_two(format.fraction_bits - exponent)));
  return sign |
         ((static_cast<std::uint32_t>(exponent + format.bias() - 1) << format.fraction_bits) +
          steps);
}

/// AddressSanitizer reports any use of poisoned bytes.
void set_poison([[maybe_unused]] void* start, [[maybe_unused]] std::size_t size,
                [[maybe_unused]] bool poisoned) {
#if defined(__SANITIZE_ADDRESS__)
  (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, size);
#endif
}

void run_on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> others;
  for (int i = 1; i < count; ++i) others.push_back(std::async(std::launch::async, body, i));
  body(0);
  for (auto& other : others) other.get();
}

}  // namespace

Context EveryTier::context(int threads) { return {GetParam(), threads, run_on_threads}; }

double rounded(DType dtype, double value) { return decode(dtype, encode(dtype, value)); }

Buffer::Buffer(DType dtype, std::int64_t rows, std::int64_t columns, Order order,
               std::int64_t gap) {
  const bool by_rows = order == Order::kRowMajor;
  const std::int64_t runs = by_rows ? rows : columns;
  const std::int64_t length = by_rows ? columns : rows;
  const std::int64_t stride = length + gap + (bits(dtype) < 8 ? (length + gap) % 2 : 0);
  size_ = runs == 0 ? 0 : (((runs - 1) * stride + length) * bits(dtype) + 7) / 8;

  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t usable = (size_ + page - 1) / page * page;
  const std::size_t mapped = usable + 2 * page;
  void* mapping = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapping) + page;
  mprotect(start, usable, PROT_READ | PROT_WRITE);
  std::memset(start, 0xFF, usable);
  set_poison(start, usable - size_, true);
  pages_.reset(mapping, [=](void* pages) {
    set_poison(start, usable, false);
    munmap(pages, mapped);
  });
  view_ = {start + usable - size_, dtype, rows, columns, by_rows ? stride : 1,
           by_rows ? 1 : stride};
}

double Buffer::get(std::int64_t row, std::int64_t column) const {
  const std::int64_t bit =
      (row * view_.row_stride + column * view_.column_stride) * bits(view_.dtype);
  std::uint32_t code = 0;
  std::memcpy(&code, view_.at(row, column), (bits(view_.dtype) + 7) / 8);
  return decode(view_.dtype, code >> bit % 8);
}

void Buffer::set(std::int64_t row, std::int64_t column, double value) {
  const std::uint32_t code = encode(view_.dtype, value);
  std::byte* address = view_.at(row, column);
  if (bits(view_.dtype) >= 8) {
    std::memcpy(address, &code, bits(view_.dtype) / 8);
    return;
  }
  const auto shift =
      static_cast<int>((row * view_.row_stride + column * view_.column_stride) % 2 * 4);
  *address = (*address & ~(std::byte{15} << shift)) | std::byte(code & 15) << shift;
}

Buffer& Buffer::fill(double value) {
  for (std::int64_t i = 0; i < view_.rows; ++i) {
    for (std::int64_t j = 0; j < view_.columns; ++j) set(i, j, value);
  }
  return *this;
}

Buffer& Buffer::fill(std::mt19937& random, double lowest, double highest) {
  const double margin = is_integer(view_.dtype) ? 0.499 : 0;
  const double step = (highest - lowest + 2 * margin) / std::mt19937::max();
  for (std::int64_t i = 0; i < view_.rows; ++i) {
    for (std::int64_t j = 0; j < view_.columns; ++j) {
      set(i, j, lowest - margin + step * static_cast<double>(random()));
    }
  }
  return *this;
}

testing::AssertionResult near(const Buffer& out, const std::vector<double>& expected,
                              double relative, double absolute) {
  const std::int64_t n = out.view().columns;
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    const double got = out.get(i / n, i % n);
    const double wanted = expected[i];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    if (std::isfinite(wanted) && std::abs(got - wanted) <= absolute + relative * std::abs(wanted))
      continue;
    return testing::AssertionFailure()
           << "(" << i / n << ", " << i % n << ") is " << got << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

}  // namespace foothill::test
