#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "foothill/context.h"
#include "foothill/error.h"
#include "foothill/matrix.h"

namespace foothill::test {

/// A suite whose tests run once for each tier that this machine has.
class EveryTier : public testing::TestWithParam<Isa> {
 protected:
  /// With real threads, more of them than most test machines have cores.
  static Context context(int threads = 3);

  std::mt19937 random{2024};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FOOTHILL_TEST_ON_EVERY_TIER(Suite)                                           \
  using Suite = ::foothill::test::EveryTier;                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(::foothill::available_isas()), \
                           [](const auto& tier) { return std::string(name(tier.param)); })
// NOLINTEND(bugprone-macro-parentheses)

/// `value` rounded to a type, by scalar code that shares nothing with the kernels.
double rounded(DType dtype, double value);

enum class Order : std::uint8_t { kRowMajor, kColumnMajor };

/// A matrix that ends at a page which cannot be read, so that running over crashes. Under
/// AddressSanitizer, so does running under. Its gaps and unset elements hold bytes of 0xFF, which
/// are NaN.
class Buffer {
 public:
  Buffer(DType dtype, std::int64_t rows, std::int64_t columns, Order order = Order::kRowMajor,
         std::int64_t gap = 0);

  double get(std::int64_t row, std::int64_t column) const;
  void set(std::int64_t row, std::int64_t column, double value);
  Buffer& fill(double value);
  /// Uniform; integers reach both ends.
  Buffer& fill(std::mt19937& random, double lowest, double highest);

  const MutableMatrix& view() const { return view_; }
  template <class T = void>
  T* data() const {
    return static_cast<T*>(view_.data);
  }
  Vector vector() const { return {view_.data, view_.dtype}; }
  /// All bytes, with the gaps.
  std::string_view raw() const { return {static_cast<const char*>(view_.data), size_}; }

 private:
  std::shared_ptr<void> pages_;
  std::size_t size_ = 0;
  MutableMatrix view_;
};

/// Whether each element, row by row, is within `absolute + relative * |expected|`.
testing::AssertionResult near(const Buffer& out, const std::vector<double>& expected,
                              double relative = 0, double absolute = 0);

/// The message of the Error that `call` throws.
template <class Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace foothill::test
