#include "torch/ops/core/call.h"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "torch/device/runtime/ivalues.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {
namespace {

/// The first tensor on an npu, or else the first of all, for Checks to refuse.
std::pair<const char*, at::Tensor> leading_tensor(const c10::FunctionSchema& schema,
                                                  c10::ArrayRef<c10::IValue> arguments) {
  std::pair<const char*, at::Tensor> found{schema.arguments().front().name().c_str(), {}};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (!found.second.defined() || (found.second.is_cpu() && !tensor.is_cpu())) {
        found = {schema.arguments()[i].name().c_str(), tensor};
      }
    });
  }
  return found;
}

bool is_traced(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kTracers{c10::DispatchKey::Python, c10::DispatchKey::Functionalize};
  return tensor.is_meta() || tensor.key_set().has_any(kTracers);
}

std::string span_of(std::int64_t least, std::int64_t most) {
  return most == Call::kUnbounded ? c10::str("at least ", least)
                                  : c10::str("from ", least, " to ", most);
}

}  // namespace

Call::Call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments)
    : arguments_(schema, arguments),
      first_(leading_tensor(schema, arguments)),
      checks_(arguments_.op(), first_.first, first_.second),
      has_values_(!is_traced(first_.second)) {}

at::Tensor Call::empty(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const {
  return first_.second.new_empty_symint(sizes, dtype);
}

at::Tensor Call::zeros(c10::SymIntArrayRef sizes, c10::ScalarType dtype) const {
  return first_.second.new_zeros_symint(sizes, dtype);
}

at::Tensor Call::arange(const c10::SymInt& count) const {
  return at::arange(count, at::dtype(at::kLong).device(first_.second.device()));
}

bool Call::has(const char* name) const { return arguments_[name].declaration != nullptr; }

bool Call::given(const char* name) const { return static_cast<bool>(arguments_[name]); }

const c10::IValue& Call::operator[](const char* name) const {
  const Argument argument = arguments_[name];
  TORCH_INTERNAL_ASSERT(argument.declaration != nullptr, op(), " has no argument ", name);
  return argument.value;
}

const c10::IValue& Call::present(const char* name) const {
  const c10::IValue& value = (*this)[name];
  TORCH_CHECK(!value.isNone(), op(), ": ", name, " must be given, but got None");
  return value;
}

at::Tensor Call::tensor(const char* name, Dtypes dtypes) const {
  const c10::IValue& value = (*this)[name];
  if (!given(name)) {
    TORCH_CHECK(arguments_[name].declaration->type()->kind() == c10::TypeKind::OptionalType, op(),
                ": ", name, " must be a tensor, but got None");
    return {};
  }
  checks_.tensor(name, value.toTensor(), dtypes);
  return value.toTensor();
}

at::Tensor Call::tensor(const char* name, Dtypes dtypes, std::int64_t rank) const {
  at::Tensor found = tensor(name, dtypes);
  checks_.rank(name, found, rank, rank);
  return found;
}

at::Tensor Call::shaped(const char* name, Dtypes dtypes,
                        std::initializer_list<c10::SymIntArrayRef> shapes) const {
  at::Tensor found = tensor(name, dtypes);
  checks_.shape(name, found, shapes);
  return found;
}

at::Tensor Call::needed(const char* name, Dtypes dtypes) const {
  arguments_.required(name);
  return tensor(name, dtypes);
}

Tensors Call::tensors(const char* name, Dtypes dtypes) const {
  Tensors found;
  if (!given(name)) return found;
  for (const c10::IValue& item : (*this)[name].toListRef()) {
    TORCH_CHECK(item.isTensor() && item.toTensor().defined(), op(), ": ", name,
                " must hold tensors, but got None at position ", found.size());
    checks_.tensor(name, item.toTensor(), dtypes);
    found.push_back(item.toTensor());
  }
  return found;
}

void Call::rank(const char* name, std::int64_t least, std::int64_t most) const {
  checks_.rank(name, tensor(name), least, most);
}

at::Tensor Call::indices(const char* name, std::int64_t least, const c10::SymInt& most) const {
  at::Tensor found = tensor(name, kIndices);
  if (!found.defined()) return found;
  if (has_values_) check_range(op(), name, integers_of(found), least, most.expect_int());
  return found.to(at::kLong);
}

std::vector<std::int64_t> Call::integers(const char* name, std::int64_t least,
                                         std::int64_t most) const {
  const c10::IValue& value = (*this)[name];
  std::vector<std::int64_t> found;
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu()) {
    const c10::ScalarType dtype = value.toTensor().scalar_type();
    TORCH_CHECK(dtype == at::kInt || dtype == at::kLong, op(), ": ", name,
                " must be int32 or int64, but got ", dtype_name(dtype));
    found = integers_of(value.toTensor());
  } else if (value.isTensor()) {
    TORCH_INTERNAL_ASSERT(has_values_, op(), " reads ", name, " while it is traced");
    if (const at::Tensor held = tensor(name, kIndices); held.defined()) found = integers_of(held);
  } else if (!value.isNone()) {
    for (const c10::IValue& item : value.toListRef()) {
      found.push_back(item.toSymInt().guard_int(__FILE__, __LINE__));
    }
  }
  check_range(op(), name, found, least, most);
  return found;
}

std::int64_t Call::integer(const char* name, std::int64_t least, std::int64_t most) const {
  const std::int64_t value = present(name).toSymInt().guard_int(__FILE__, __LINE__);
  TORCH_CHECK(value >= least && value <= most, op(), ": ", name, " must be ", span_of(least, most),
              ", but got ", value);
  return value;
}

std::int64_t Call::mode(const char* name, std::initializer_list<std::int64_t> choices) const {
  const std::int64_t value = integer(name);
  TORCH_CHECK(std::ranges::count(choices, value) > 0, op(), ": ", name, " must be one of ",
              c10::Join(", ", choices), ", but got ", value);
  return value;
}

std::int64_t Call::axis(const char* name, std::int64_t rank) const {
  const std::int64_t value = integer(name, -rank, rank - 1);
  return value < 0 ? value + rank : value;
}

double Call::real(const char* name) const { return present(name).toScalar().toDouble(); }

bool Call::flag(const char* name) const {
  const c10::IValue& value = (*this)[name];
  return !value.isNone() && value.toBool();
}

std::string_view Call::word(const char* name,
                            std::initializer_list<std::string_view> choices) const {
  const c10::IValue& value = (*this)[name];
  if (value.isNone()) return *choices.begin();
  const std::string_view text = value.toStringView();
  TORCH_CHECK(std::ranges::count(choices, text) > 0, op(), ": ", name, " must be one of '",
              c10::Join("', '", choices), "', but got '", text, "'");
  return text;
}

}  // namespace foothill::npu
