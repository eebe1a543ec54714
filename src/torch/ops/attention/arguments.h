// The attention operators take up to 48 arguments, and each comes in several forms that spell and
// order them differently. So their kernels are boxed, and read arguments by name.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "torch/ops/checks.h"

namespace foothill::npu::attention {

using Results = std::vector<c10::IValue>;

/// One argument of a call. One that the schema lacks reads as None.
struct Argument {
  const char* name;
  const c10::IValue& value;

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

class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

  /// The operator's name, without its namespace.
  const char* op() const { return op_; }

  Argument operator[](const char* name) const { return any_of({name}); }
  /// The first of these spellings that the schema has.
  Argument any_of(std::initializer_list<const char*> names) const;

  /// Throws for None, which PyTorch lets through as an undefined tensor.
  const at::Tensor& required(const char* name) const;
  const at::Tensor& required(const char* name, const Checks& check, c10::ScalarType dtype,
                             c10::SymIntArrayRef sizes) const;

  /// The values of a list, or of a CPU vector. None has none.
  std::vector<std::int64_t> integers(const Argument& argument) const;

  /// Throws NotImplementedError if any of these is given.
  void refuse(std::initializer_list<const char*> names) const;

 private:
  const c10::FunctionSchema& schema_;
  const char* op_;
  c10::ArrayRef<c10::IValue> values_;
};

using Kernel = Results (*)(const Arguments&);

void run_boxed(Kernel kernel, const c10::OperatorHandle& op, torch::jit::Stack* stack);

template <Kernel kKernel>
void run_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_boxed(kKernel, op, stack);
}

template <Kernel kKernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<&run_boxed<kKernel>>();
}

/// Registers a kernel that checks devices itself, and for meta tensors only makes its outputs.
template <Kernel kKernel>
torch::CppFunction by_name() {
  return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, boxed<kKernel>());
}

/// Defines an operator whose schema comes in parts, which its forms share.
template <class... Parts>
void define(torch::Library& library, torch::CppFunction kernel, const std::vector<at::Tag>& tags,
            const Parts&... schema) {
  library.def(c10::str(schema...).c_str(), std::move(kernel), tags);
}

/// Copies results into the list `out`, and returns that. Where a result is absent or an empty
/// placeholder, callers pass a tensor of any kind, and it is left alone.
Results store_in_out(const Arguments& arguments, const Results& results);

/// The `.out` form of a kernel.
template <Kernel kKernel>
Results into_out(const Arguments& arguments) {
  return store_in_out(arguments, kKernel(arguments));
}

/// Answers a query for the workspace of an `.out` form. Our kernels need none.
Results empty_workspace(const Arguments& arguments);

}  // namespace foothill::npu::attention
