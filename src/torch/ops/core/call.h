#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <vector>

#include "torch/ops/core/checks.h"
#include "torch/ops/core/named_arguments.h"

namespace foothill::npu {

using Tensors = std::vector<at::Tensor>;
using Dtypes = std::initializer_list<c10::ScalarType>;

inline constexpr Dtypes kFloats = {at::kFloat, at::kHalf, at::kBFloat16};
inline constexpr Dtypes kHalves = {at::kHalf, at::kBFloat16};
inline constexpr Dtypes kIndices = {at::kInt, at::kLong};

/// The arguments of one call of a composed operator, by their names in its schema. Each reader
/// checks what it reads, with a message that names the operator and the argument. An optional
/// tensor that is None reads as undefined, and passes every check.
class Call {
 public:
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

  /// Throws unless some tensor is on an npu or is a meta tensor.
  Call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

  const char* op() const { return checks_.op(); }
  /// For tensors that are not arguments themselves, such as the items of a list.
  const Checks& checks() const { return checks_; }

  /// False while a compiler traces the call: sizes may be symbolic, and no element can be read.
  bool has_values() const { return has_values_; }
  /// A new contiguous tensor on the call's device.
  at::Tensor empty(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const;
  at::Tensor zeros(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const;
  /// 0 to `count` - 1, as int64.
  at::Tensor arange(const c10::SymInt& count) const;

  /// Whether the schema has this argument, for functions that serve several operators.
  bool has(const char* name) const;
  /// Whether the schema has this argument, and it is neither None nor an empty list.
  bool given(const char* name) const;
  const c10::IValue& operator[](const char* name) const;

  /// On the call's device and, if `dtypes` lists any, of one of them.
  at::Tensor tensor(const char* name, Dtypes dtypes = {}) const;
  /// As tensor(), with this many dimensions.
  at::Tensor tensor(const char* name, Dtypes dtypes, std::int64_t rank) const;
  /// As tensor(), with one of these shapes.
  at::Tensor shaped(const char* name, Dtypes dtypes,
                    std::initializer_list<c10::SymIntArrayRef> shapes) const;
  /// As tensor(), for an optional argument that this call needs.
  at::Tensor needed(const char* name, Dtypes dtypes = {}) const;
  Tensors tensors(const char* name, Dtypes dtypes = {}) const;
  void rank(const char* name, std::int64_t least, std::int64_t most) const;

  /// An int32 or int64 tensor as int64. Throws for an element outside `least` to `most`.
  at::Tensor indices(const char* name, std::int64_t least, const c10::SymInt& most) const;
  /// A list of integers, or the elements of an integer tensor on the npu or the CPU, each from
  /// `least` to `most`. Empty for None. A tensor needs has_values().
  std::vector<std::int64_t> integers(const char* name, std::int64_t least = -kUnbounded,
                                     std::int64_t most = kUnbounded) const;

  std::int64_t integer(const char* name, std::int64_t least = -kUnbounded,
                       std::int64_t most = kUnbounded) const;
  /// An integer that must be one of `choices`.
  std::int64_t mode(const char* name, std::initializer_list<std::int64_t> choices) const;
  /// A dimension of a tensor of this rank, counted from the front.
  std::int64_t axis(const char* name, std::int64_t rank) const;
  /// A float or a Scalar.
  double real(const char* name) const;
  /// False for None.
  bool flag(const char* name) const;
  /// One of `choices`; the first for None.
  std::string_view word(const char* name, std::initializer_list<std::string_view> choices) const;

 private:
  const c10::IValue& present(const char* name) const;

  NamedArguments arguments_;
  std::pair<const char*, at::Tensor> first_;
  Checks checks_;
  bool has_values_;
};

}  // namespace foothill::npu
