#include "torch/ops/attention/arguments.h"

#include <string>

#include "torch/ops/kernel_call.h"

namespace foothill::npu::attention {

Argument::operator bool() const {
  if (value.isTensor()) return value.toTensor().defined();
  return value.isList() ? !value.toListRef().empty() : !value.isNone();
}

const at::Tensor& Argument::tensor() const {
  static const at::Tensor undefined;
  return value.isNone() ? undefined : value.toTensor();
}

Arguments::Arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
    : schema_(op.schema()),
      op_(schema_.name().c_str() + schema_.name().rfind(':') + 1),
      values_(torch::jit::last(stack, schema_.arguments().size())) {}

Argument Arguments::any_of(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    const std::string_view wanted = name;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      if (schema_.arguments()[i].name() == wanted) return {name, values_[i]};
    }
  }
  static const c10::IValue none;
  return {*names.begin(), none};
}

const at::Tensor& Arguments::required(const char* name) const {
  const at::Tensor& tensor = (*this)[name].tensor();
  TORCH_CHECK(tensor.defined(), op_, ": ", name, " must be a tensor, but got None");
  return tensor;
}

const at::Tensor& Arguments::required(const char* name, const Checks& check, c10::ScalarType dtype,
                                      c10::SymIntArrayRef sizes) const {
  const at::Tensor& tensor = required(name);
  check.tensor(name, tensor, {dtype});
  check.shape(name, tensor, {sizes});
  return tensor;
}

std::vector<std::int64_t> Arguments::integers(const Argument& argument) const {
  if (!argument) return {};
  if (argument.value.isList()) return argument.value.toIntVector();
  const at::Tensor& tensor = argument.tensor();
  TORCH_CHECK(tensor.is_cpu(), op_, ": the ", argument.name, " tensor must be on CPU, but is on ",
              tensor.device());
  TORCH_CHECK(tensor.dim() == 1 && c10::isIntegralType(tensor.scalar_type(), false), op_, ": the ",
              argument.name, " tensor must be 1-dimensional and hold integers, but got ",
              dtype_name(tensor.scalar_type()), " of shape ", tensor.sizes());
  const at::Tensor dense = tensor.to(at::kLong).contiguous();
  const auto* first = dense.const_data_ptr<std::int64_t>();
  return {first, first + dense.numel()};
}

void Arguments::refuse(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    TORCH_CHECK_NOT_IMPLEMENTED(!(*this)[name], op_, ": ", name, " is not implemented");
  }
}

void run_boxed(Kernel kernel, const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Results results = kernel(Arguments(op, *stack));
  torch::jit::drop(*stack, op.schema().arguments().size());
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

Results store_in_out(const Arguments& arguments, const Results& results) {
  const Checks check(arguments.op(), "query", arguments["query"].tensor());
  const c10::ArrayRef<c10::IValue> out = arguments["out"].value.toListRef();
  TORCH_CHECK(out.size() == results.size(), check.op(), ": out must hold ", results.size(),
              " tensors, but got ", out.size());
  std::vector<std::size_t> wanted;
  for (std::size_t i = 0; i < out.size(); ++i) {
    const at::Tensor& result = results[i].toTensor();
    if (!result.defined() || (result.dim() == 1 && result.sym_size(0) == 0)) continue;
    const std::string name = c10::str("out[", i, "]");
    check.tensor(name.c_str(), out[i].toTensor(), {result.scalar_type()});
    check.shape(name.c_str(), out[i].toTensor(), {result.sym_sizes()});
    wanted.push_back(i);
  }
  for (const std::size_t i : wanted) out[i].toTensor().copy_(results[i].toTensor());
  return out.vec();
}

Results empty_workspace(const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const Checks check(arguments.op(), "query", query);
  return {new_output({0}, query.scalar_type(), query)};
}

}  // namespace foothill::npu::attention
