#include "torch/ops/attention/arguments.h"

#include <string>

#include "torch/device/memory/temporaries.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::attention {

Arguments::Arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
    : NamedArguments(op.schema(), torch::jit::last(stack, op.schema().arguments().size())) {}

const at::Tensor& Arguments::required(const char* name, const Call& check, c10::ScalarType dtype,
                                      c10::SymIntArrayRef sizes) const {
  const at::Tensor& tensor = required(name);
  check.check_tensor(name, tensor, {dtype});
  check.check_shape(name, tensor, {sizes});
  return tensor;
}

std::vector<std::int64_t> Arguments::integers(const Argument& argument) const {
  if (!argument) return {};
  if (argument.value.isList()) return argument.value.toIntVector();
  const at::Tensor& tensor = argument.tensor();
  TORCH_CHECK(tensor.is_cpu(), op(), ": the ", argument.name, " tensor must be on CPU, but is on ",
              tensor.device());
  TORCH_CHECK(tensor.dim() == 1 && c10::isIntegralType(tensor.scalar_type(), false), op(), ": the ",
              argument.name, " tensor must be 1-dimensional and hold integers, but got ",
              dtype_name(tensor.scalar_type()), " of shape ", tensor.sizes());
  const at::Tensor dense = tensor.to(at::kLong).contiguous();
  const auto* first = dense.const_data_ptr<std::int64_t>();
  return {first, first + dense.numel()};
}

void Arguments::refuse(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    TORCH_CHECK_NOT_IMPLEMENTED(!(*this)[name], op(), ": ", name, " is not implemented");
  }
}

void run_boxed(Kernel kernel, const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::size_t count = op.schema().arguments().size();
  check_written(op.schema(), torch::jit::last(*stack, count));
  Results results = with_temporaries(op.schema(), torch::jit::last(*stack, count),
                                     [&] { return kernel(Arguments(op, *stack)); });
  torch::jit::drop(*stack, count);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

Results store_in_out(const Arguments& arguments, const Results& results) {
  const Call check(arguments.op(), "query", arguments["query"].tensor());
  const c10::ArrayRef<c10::IValue> out = arguments["out"].value.toListRef();
  check.require(out.size() == results.size(), "out must hold ", results.size(),
                " tensors, but got ", out.size());
  std::vector<std::size_t> wanted;
  for (std::size_t i = 0; i < out.size(); ++i) {
    const at::Tensor& result = results[i].toTensor();
    if (!result.defined() || (result.dim() == 1 && result.sym_size(0) == 0)) continue;
    const std::string name = c10::str("out[", i, "]");
    check.check_tensor(name.c_str(), out[i].toTensor(), {result.scalar_type()});
    check.check_shape(name.c_str(), out[i].toTensor(), {result.sym_sizes()});
    wanted.push_back(i);
  }
  for (const std::size_t i : wanted) out[i].toTensor().copy_(results[i].toTensor());
  return {out.begin(), out.end()};
}

Results empty_workspace(const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const Call check(arguments.op(), "query", query);
  return {new_output({0}, query.scalar_type(), query)};
}

}  // namespace foothill::npu::attention
