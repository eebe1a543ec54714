// The attention operators take up to 48 arguments, and each comes in several forms that spell and
// order them differently. So their kernels are boxed, and read arguments by name.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "torch/ops/core/call.h"
#include "torch/ops/core/named_arguments.h"

namespace foothill::npu::attention {

class Arguments : public NamedArguments {
 public:
  Arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

  using NamedArguments::required;
  const at::Tensor& required(const char* name, const Call& check, c10::ScalarType dtype,
                             c10::SymIntArrayRef sizes) const;

  /// The values of a list, or of a CPU vector. None has none.
  std::vector<std::int64_t> integers(const Argument& argument) const;

  /// Throws NotImplementedError if any of these is given.
  void refuse(std::initializer_list<const char*> names) const;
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
