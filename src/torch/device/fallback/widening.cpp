#include "torch/device/fallback/widening.h"

#include <ATen/ops/repeat_interleave_native.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {
namespace {

struct Widening {
  std::optional<c10::ScalarType> narrow;  ///< None for float16 and bfloat16, and wide results.
  c10::ScalarType wide;
  bool is_of_values;  ///< Otherwise of indices, which go in and leave the results as they are.

  bool takes(c10::ScalarType dtype) const {
    return narrow ? dtype == *narrow : dtype == at::kHalf || dtype == at::kBFloat16;
  }
};

/// PyTorch has no error type for a refused dtype, but its wording is regular.
std::optional<Widening> cure_for(const c10::FunctionSchema& schema, const std::string& message) {
  const auto says = [&](const std::string& text) { return message.find(text) != message.npos; };
  const bool lacks_kernel = says("not implemented") || says("not supported") || says("Unsupported");
  for (const c10::ScalarType narrow : {at::kHalf, at::kBFloat16}) {
    if (lacks_kernel && says(c10::toString(narrow))) return Widening{narrow, at::kFloat, true};
  }
  // transformers counts each expert's tokens with histc, in int32 on every device but the CPU.
  if (lacks_kernel && schema.name() == "aten::histc") {
    for (const c10::ScalarType narrow : {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong}) {
      if (says(c10::toString(narrow))) return Widening{narrow, at::kDouble, true};
    }
  }
  const bool wants_int64 = says("Long") || says("long") || says("int64");
  if (wants_int64 && !lacks_kernel) return Widening{at::kInt, at::kLong, false};
  return std::nullopt;
}

/// Other int32 arguments hold values, and a mix of value dtypes stays an error.
bool holds_indices(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return !is_written(argument) &&
         (name.starts_with("ind") || name.ends_with("indices") || name.starts_with("target"));
}

/// Returns false, and calls nothing, if no argument is narrow.
bool call_widened(const c10::FunctionSchema& schema, const Widening& cure, torch::jit::Stack* stack,
                  BoxedCall call) {
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);

  const std::size_t count = schema.arguments().size();
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // The original, and its stand-in.
  bool any_widened = false;
  torch::jit::Stack wide;
  for (std::size_t i = 0; i < count; ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool concerned = cure.is_of_values || holds_indices(argument);
    wide.push_back(map_tensors(torch::jit::peek(*stack, i, count), [&](const at::Tensor& tensor) {
      if (!concerned || !cure.takes(tensor.scalar_type())) return tensor;
      any_widened = true;
      // Not a plain cast, which cannot give float64.
      at::Tensor widened = tensor.to(tensor.options().dtype(cure.wide));
      if (is_written(argument)) written.emplace_back(tensor, widened);
      return widened;
    }));
  }
  if (!any_widened) return false;
  call(&wide);

  for (const auto& [original, widened] : written) {
    if (original.sizes() != widened.sizes()) original.resize_(widened.sizes());
    original.copy_(widened);
  }
  torch::jit::drop(*stack, count);
  for (const c10::IValue& result : wide) {
    stack->push_back(map_tensors(result, [&](const at::Tensor& made) {
      for (const auto& [original, widened] : written) {
        if (made.is_same(widened)) return original;
      }
      const bool narrows = cure.is_of_values && made.scalar_type() == cure.wide;
      return narrows && cure.narrow ? made.to(*cure.narrow) : made;
    }));
  }
  return true;
}

}  // namespace

bool retry_widened(const c10::FunctionSchema& schema, const c10::Error& refusal,
                   torch::jit::Stack* stack, BoxedCall call) {
  const std::optional<Widening> cure = cure_for(schema, refusal.msg());
  try {
    return cure && call_widened(schema, *cure, stack, call);
  } catch (const c10::Error& second) {
    // A complaint about a dtype that the caller never passed would only mislead.
    if (second.msg().find(c10::toString(cure->wide)) != std::string::npos) return false;
    throw;
  }
}

void call_in_float32(const c10::FunctionSchema& schema, c10::ScalarType narrow,
                     torch::jit::Stack* stack, BoxedCall call) {
  if (!call_widened(schema, {narrow, at::kFloat, true}, stack, call)) call(stack);
}

void call_all_in_float32(const c10::FunctionSchema& schema, torch::jit::Stack* stack,
                         BoxedCall call) {
  if (!call_widened(schema, {std::nullopt, at::kFloat, true}, stack, call)) call(stack);
}

at::Tensor repeat_interleave_through_float32(const at::Tensor& self, const at::Tensor& repeats,
                                             std::optional<std::int64_t> dim,
                                             std::optional<c10::SymInt> size) {
  const c10::ScalarType dtype = self.scalar_type();
  const bool widens =
      c10::isReducedFloatingType(dtype) && self.requires_grad() && c10::GradMode::is_enabled();
  const at::Tensor out = at::native::repeat_interleave_symint(widens ? self.to(at::kFloat) : self,
                                                              repeats, dim, std::move(size));
  return widens ? out.to(dtype) : out;
}

}  // namespace foothill::npu
