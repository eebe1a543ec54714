#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// One argument of a call. One that the schema lacks reads as None.
struct Argument {
  const char* name;
  const c10::IValue& value;
  const c10::Argument* declaration = nullptr;  ///< Null if the schema lacks it.

  /// It is not None, an undefined tensor or an empty list.
  explicit operator bool() const;
  /// Undefined for None.
  const at::Tensor& tensor() const;
  std::int64_t integer(std::int64_t otherwise = 0) const {
    return value.isNone() ? otherwise : value.toInt();
  }
  double real() const { return value.toDouble(); }
  bool flag() const { return !value.isNone() && value.toBool(); }
  std::string_view text() const { return value.isNone() ? "" : value.toStringView(); }
};

/// The arguments of a boxed call, by their names in its schema.
class NamedArguments {
 public:
  NamedArguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values);

  /// The operator's name, without its namespace.
  const char* op() const { return op_; }

  Argument operator[](const char* name) const { return any_of({name}); }
  /// The first of these spellings that the schema has.
  Argument any_of(std::initializer_list<const char*> names) const;

  /// Throws for None, which PyTorch lets through as an undefined tensor.
  const at::Tensor& required(const char* name) const;

 private:
  const c10::FunctionSchema& schema_;
  const char* op_;
  c10::ArrayRef<c10::IValue> values_;
};

}  // namespace foothill::npu
