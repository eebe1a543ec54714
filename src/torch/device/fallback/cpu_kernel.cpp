#include "torch/device/fallback/cpu_kernel.h"

#include <ATen/ExpandUtils.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "chip/operator_results.h"
#include "torch/device/memory/strided_arrays.h"
#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {
namespace {

constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

/// Below this, a second pass over a result costs less than finding its dtype beforehand.
constexpr std::int64_t kMinOnePassElements = 1 << 14;

/// Empty for another library's operator.
std::string_view aten_name(const c10::OperatorName& op) {
  constexpr std::string_view kPrefix = "aten::";
  return op.name.starts_with(kPrefix) ? std::string_view(op.name).substr(kPrefix.size()) : "";
}

bool is_out_form(const c10::FunctionSchema& out, const c10::FunctionSchema& plain) {
  const std::span<const c10::Argument> arguments = out.arguments();
  return arguments.size() == plain.arguments().size() + 1 && arguments.back().is_out() &&
         std::ranges::equal(arguments.first(arguments.size() - 1), plain.arguments(),
                            [](const auto& a, const auto& b) { return *a.type() == *b.type(); });
}

/// The overload that writes a row-major pointwise operator's result into a given tensor, or null.
const c10::OperatorHandle* find_out_form(const c10::OperatorHandle& op) {
  static const auto* const forms = [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    std::unordered_multimap<std::string, c10::OperatorHandle> overloads;
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (!has_row_major_results(aten_name(name))) continue;
      if (const auto known = dispatcher.findSchema(name)) overloads.emplace(name.name, *known);
    }
    auto* all = new ska::flat_hash_map<c10::OperatorHandle, c10::OperatorHandle>;
    for (const auto& [name, plain] : overloads) {
      if (!plain.hasTag(at::Tag::pointwise)) continue;
      for (auto [found, end] = overloads.equal_range(name); found != end; ++found) {
        const c10::OperatorHandle& out = found->second;
        if (out.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
            is_out_form(out.schema(), plain.schema())) {
          all->emplace(plain, out);
        }
      }
    }
    return all;
  }();
  const auto found = forms->find(op);
  return found != forms->end() ? &found->second : nullptr;
}

/// Whether large operands are permuted, yet keep their rows whole, as the heads of attention do.
/// The CPU's loops are then as fast into a row-major result. Otherwise a blocked copy is faster.
bool gains_by_one_pass(const torch::jit::Stack& arguments) {
  bool any_scattered = false;
  for (const c10::IValue& value : arguments) {
    if (!value.isTensor()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || tensor.numel() < kMinOnePassElements) continue;
    if (tensor.layout() != c10::kStrided || tensor.stride(-1) > 1) return false;
    any_scattered |= !tensor.is_contiguous();
  }
  return any_scattered;
}

/// Leaves the promotion of dtypes to the operator, by calling it on no elements.
at::Tensor new_pointwise_result(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  c10::DimVector shape;
  torch::jit::Stack probe;
  for (const c10::IValue& value : arguments) {
    probe.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      shape = at::infer_size_dimvector(shape, tensor.sizes());
      return tensor.dim() == 0 ? tensor : tensor.new_empty({0});
    }));
  }
  op.redispatchBoxed(kHostKeys, &probe);
  return probe.front().toTensor().new_empty(shape);
}

bool make_row_major(const c10::OperatorHandle& op, torch::jit::Stack& results) {
  bool reordered = false;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].isTensor()) continue;
    const at::Tensor& made = results[i].toTensor();
    if (made.defined() && made.layout() == c10::kStrided && !made.is_contiguous() &&
        op.schema().returns()[i].alias_info() == nullptr && is_row_major(op)) {
      const at::Tensor dense = made.new_empty(made.sizes());
      results[i] = copy_elements(dense, made) ? dense : dense.copy_(made);
      reordered = true;
    }
  }
  return reordered;
}

void integers_to_float32(const c10::FunctionSchema& schema, torch::jit::Stack& arguments) {
  if (schema.is_mutable() || !gives_float32_for_integers(aten_name(schema.operator_name()))) return;
  const auto settles_dtype = [](const c10::IValue& value) {  // A string is a rounding mode.
    return value.isTensor() ? !c10::isIntegralType(value.toTensor().scalar_type(), true)
                            : value.isDouble() || value.isComplexDouble() || value.isString();
  };
  if (std::ranges::any_of(arguments, settles_dtype)) return;
  for (c10::IValue& value : arguments) {
    value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.to(at::kFloat); });
  }
}

}  // namespace

bool is_row_major(const c10::OperatorHandle& op) {
  return has_row_major_results(aten_name(op.operator_name()));
}

bool call_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (c10::get_default_dtype_as_scalartype() != at::kFloat) integers_to_float32(op.schema(), stack);
  if (const c10::OperatorHandle* out = gains_by_one_pass(stack) ? find_out_form(op) : nullptr) {
    stack.emplace_back(new_pointwise_result(op, stack));
    out->redispatchBoxed(kHostKeys, &stack);
    return true;
  }
  op.redispatchBoxed(kHostKeys, &stack);
  return make_row_major(op, stack);
}

}  // namespace foothill::npu
