#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <ostream>
#include <string_view>
#include <vector>

#include "chip/chip.h"
#include "torch/ops/core/signature.h"

namespace foothill::npu {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;
using Dtypes = std::initializer_list<c10::ScalarType>;
using Shapes = std::initializer_list<c10::SymIntArrayRef>;
/// What an operator returns.
using Results = c10::SmallVector<c10::IValue, 4>;

inline constexpr Dtypes kFloats = {at::kFloat, at::kHalf, at::kBFloat16};
inline constexpr Dtypes kHalves = {at::kHalf, at::kBFloat16};
inline constexpr Dtypes kIndices = {at::kInt, at::kLong};
/// The highest rank that the chip's operators take.
inline constexpr std::int64_t kMaxRank = 8;
/// The longest last dimension that its matmuls take.
inline constexpr std::int64_t kMaxLastDimension = 65535;
inline constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();

/// The chips that have an operator, or one of its options.
enum class Chips : std::uint8_t { kAll, kFromA3, kOnly950, kBefore950 };

inline bool is_chip(Generation generation) { return current_chip().generation == generation; }

/// A dtype as Python spells it, without "torch.".
std::string_view dtype_name(c10::ScalarType dtype);

/// One call of an operator. Its readers find an argument by its name in the schema and check it,
/// with a message that names the operator, the argument, what was expected and what came. An
/// optional tensor that is None reads as undefined, and passes every check.
class Call {
 public:
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

  Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const char* op() const { return signature_.op(); }
  /// False for the Meta kernel: sizes may be symbolic, and no element can be read.
  bool has_values() const { return has_values_; }

  // Arguments.

  /// Whether the schema has this argument, for functions that serve several operators.
  bool has(Name name) const { return signature_.find(name) >= 0; }
  /// Whether the schema has this argument, and it is neither None nor an empty list.
  bool given(Name name) const;
  /// Whether both are given. Throws if only one is.
  bool given_together(Name one, Name other) const;
  /// The first of these spellings that the schema has, or else the first.
  const char* spelling(std::initializer_list<const char*> names) const;
  /// Unchecked.
  const c10::IValue& operator[](Name name) const;

  /// On the call's device and, if `dtypes` lists any, of one of them.
  Tensor tensor(Name name, Dtypes dtypes = {}) const;
  /// As tensor(), with this many dimensions.
  Tensor tensor(Name name, Dtypes dtypes, std::int64_t rank) const;
  Tensor tensor(Name name, Dtypes dtypes, std::int64_t min_rank, std::int64_t max_rank) const;
  /// As tensor(), with one of these shapes.
  Tensor shaped(Name name, Dtypes dtypes, Shapes shapes) const;
  /// As shaped(), with the dtype and the shape of `other`.
  Tensor like(Name name, const Tensor& other) const;
  /// As tensor(), for an optional argument that this call needs.
  Tensor needed(Name name, Dtypes dtypes = {}) const;
  Tensors tensors(Name name, Dtypes dtypes = {}) const;
  /// An int32 or int64 tensor as int64. Throws for an element outside `min` to `max`.
  Tensor indices(Name name, std::int64_t min, const c10::SymInt& max) const;
  /// A list of integers, or the elements of an integer tensor on the npu or the CPU, each from
  /// `min` to `max`. Empty for None. A tensor needs has_values().
  Integers integers(Name name, std::int64_t min = -kUnbounded, std::int64_t max = kUnbounded) const;

  std::int64_t integer(Name name, std::int64_t min = -kUnbounded - 1,
                       std::int64_t max = kUnbounded) const;
  /// `otherwise` unless given().
  std::int64_t integer_or(Name name, std::int64_t otherwise) const;
  /// An integer that may stay symbolic.
  c10::SymInt size(Name name) const { return present(name).toSymInt(); }
  /// An integer that must be one of `choices`.
  std::int64_t mode(Name name, std::initializer_list<std::int64_t> choices) const;
  /// A dimension of a tensor of this rank, counted from the front.
  std::int64_t axis(Name name, std::int64_t rank) const;
  /// A float or a Scalar.
  double real(Name name) const;
  /// The same as a chip takes it: rounded to float32, and so perhaps infinite.
  float single(Name name) const { return static_cast<float>(real(name)); }
  /// False unless given().
  bool flag(Name name) const;
  /// Empty unless given().
  std::string_view text(Name name) const;
  /// One of `choices`; the first for None.
  std::string_view word(Name name, std::initializer_list<std::string_view> choices) const;

  // Checks.

  /// Throws `Error` with the operator's name and the message, unless `holds`. The parts are put
  /// together only then, but are always evaluated.
  template <class Error = c10::Error, class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) [[unlikely]]
      fail<Error>(message...);
  }
  template <class Error = c10::Error, class... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw Error({op(), __FILE__, __LINE__}, refusal({Printable(message)...}));
  }
  /// As require(), with NotImplementedError: a chip would run this call.
  template <class... Parts>
  void implemented(bool holds, const Parts&... what) const {
    require<c10::NotImplementedError>(holds, what..., " is not implemented");
  }
  /// Throws, naming the setting, unless the current chip is one of `chips`.
  void require_chip(Chips chips, std::string_view what) const;
  /// Throws unless some tensor is on an npu or is a meta tensor.
  void require_npu() const;

  /// These check any tensor, such as an item of a list or a view of an argument, as `name`.
  void check_tensor(const char* name, const Tensor& tensor, Dtypes dtypes = {}) const;
  void check_rank(const char* name, const Tensor& tensor, std::int64_t min, std::int64_t max) const;
  void check_shape(const char* name, const Tensor& tensor, Shapes shapes) const;
  void check_not_empty(const char* name, const Tensor& tensor) const;
  void check_range(const char* name, const Integers& values, std::int64_t min,
                   std::int64_t max) const;

  /// Whether one of these checks has thrown.
  bool has_refused() const { return has_refused_; }

  // New contiguous tensors on the call's device.

  Tensor empty(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const;
  Tensor empty_like(const Tensor& x) const { return empty(x.sym_sizes(), x.scalar_type()); }
  Tensor zeros(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const;
  /// 0 to `count` - 1, as int64.
  Tensor arange(const c10::SymInt& count) const;

 private:
  /// Erases a part's type, so that a check costs the compiler little.
  struct Printable {
    template <class T>
    explicit Printable(const T& part)
        : value(static_cast<const void*>(&part)),
          print([](std::ostream& to, const void* of) { to << *static_cast<const T*>(of); }) {}
    template <std::size_t kSize>
    explicit Printable(const char (&text)[kSize]) : value(text), print(nullptr) {}

    const void* value;
    void (*print)(std::ostream&, const void*);
  };

  std::string refusal(std::initializer_list<Printable> parts) const;
  int position(Name name) const;
  const c10::IValue& present(Name name) const;

  const Signature& signature_;
  c10::ArrayRef<c10::IValue> arguments_;
  /// The first tensor that is not on the CPU, or else the first of all. It sets the device.
  const Tensor* leader_ = nullptr;
  const char* leader_name_ = nullptr;
  bool has_values_ = true;
  mutable bool has_refused_ = false;
  mutable std::uint64_t read_ = 0;
};

/// Whether an argument is neither None nor an empty list.
bool is_given(const c10::IValue& value);

/// The elements of an int32 or int64 tensor, in their logical order.
Integers integers_of(const Tensor& tensor);

}  // namespace foothill::npu
