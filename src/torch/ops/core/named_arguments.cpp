#include "torch/ops/core/named_arguments.h"

namespace foothill::npu {

Argument::operator bool() const {
  if (value.isTensor()) return value.toTensor().defined();
  return value.isList() ? !value.toListRef().empty() : !value.isNone();
}

const at::Tensor& Argument::tensor() const {
  static const at::Tensor undefined;
  return value.isNone() ? undefined : value.toTensor();
}

NamedArguments::NamedArguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values)
    : schema_(schema), op_(schema.name().c_str() + schema.name().rfind(':') + 1), values_(values) {}

Argument NamedArguments::any_of(std::initializer_list<const char*> names) const {
  const c10::Argument* const declarations = schema_.arguments().data();
  for (const char* name : names) {
    const std::string_view wanted = name;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      if (declarations[i].name() == wanted) return {name, values_[i], declarations + i};
    }
  }
  static const c10::IValue none;
  return {*names.begin(), none};
}

const at::Tensor& NamedArguments::required(const char* name) const {
  const at::Tensor& tensor = (*this)[name].tensor();
  TORCH_CHECK(tensor.defined(), op_, ": ", name, " must be a tensor, but got None");
  return tensor;
}

}  // namespace foothill::npu
