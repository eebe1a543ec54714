// A shorter way from Python to the dispatcher. torch.ops reads a schema anew at each call, which
// costs more than a small kernel. This reads it once, takes the plain calls, and leaves all others
// (subclasses, modes, conversions, mistakes) to torch.ops.

#include "bindings/direct_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

namespace foothill::npu {
namespace {

namespace py = pybind11;

enum class Kind : std::uint8_t {
  kOther,
  kTensor,
  kInt,
  kFloat,
  kNumber,
  kBool,
  kString,
  kInts,
  kTensors
};

Kind kind_of(const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
    case c10::TypeKind::ScalarTypeType:
      return Kind::kInt;
    case c10::TypeKind::FloatType:
      return Kind::kFloat;
    case c10::TypeKind::NumberType:
      return Kind::kNumber;
    case c10::TypeKind::BoolType:
      return Kind::kBool;
    case c10::TypeKind::StringType:
      return Kind::kString;
    case c10::TypeKind::OptionalType:
      return kind_of(*type.containedType(0));
    case c10::TypeKind::ListType:
      if (type.containedType(0)->kind() == c10::TypeKind::IntType) return Kind::kInts;
      return type.containedType(0)->kind() == c10::TypeKind::TensorType ? Kind::kTensors
                                                                        : Kind::kOther;
    default:
      return Kind::kOther;
  }
}

std::optional<at::Tensor> plain_tensor(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return std::nullopt;
  return THPVariable_Unpack(object);
}

std::optional<std::int64_t> plain_int(PyObject* object) {
  if (THPDtype_Check(object)) {
    return static_cast<std::int64_t>(reinterpret_cast<THPDtype*>(object)->scalar_type);
  }
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

template <class T>
std::optional<c10::List<T>> plain_list(PyObject* object, std::optional<T> (*read)(PyObject*)) {
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return std::nullopt;
  c10::List<T> list;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    std::optional<T> item = read(PySequence_Fast_GET_ITEM(object, i));
    if (!item) return std::nullopt;
    list.push_back(std::move(*item));
  }
  return list;
}

/// Sets `value`, or returns false if `object` is not plainly of that kind.
bool read(Kind kind, PyObject* object, c10::IValue& value) {
  const auto take = [&](auto found) {
    if (found) value = std::move(*found);
    return found.has_value();
  };
  switch (kind) {
    case Kind::kTensor:
      return take(plain_tensor(object));
    case Kind::kInt:
      return take(plain_int(object));
    case Kind::kFloat:
      return PyFloat_CheckExact(object) && take(std::optional(PyFloat_AS_DOUBLE(object)));
    case Kind::kNumber:
      return read(PyLong_CheckExact(object) ? Kind::kInt : Kind::kFloat, object, value);
    case Kind::kBool:
      return PyBool_Check(object) && take(std::optional(object == Py_True));
    case Kind::kString:
      return PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object) &&
             take(std::optional(py::cast<std::string>(object)));
    case Kind::kInts:
      return take(plain_list(object, plain_int));
    case Kind::kTensors:
      return take(plain_list(object, plain_tensor));
    default:
      return false;
  }
}

py::object to_python(c10::IValue&& value) {
  if (value.isTensor()) return py::cast(std::move(value).toTensor());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isNone()) return py::none();
  py::list tensors;
  for (const c10::IValue& item : value.toListRef()) tensors.append(item.toTensor());
  return tensors;
}

class DirectCall {
 public:
  DirectCall(const std::string& name, const std::string& overload, py::object general)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())),
        general_(std::move(general)) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      parameters_.push_back({
          py::reinterpret_steal<py::object>(PyUnicode_InternFromString(argument.name().c_str())),
          kind_of(*argument.type()),
          argument.type()->kind() == c10::TypeKind::OptionalType,
          argument.default_value(),
      });
      if (!argument.kwarg_only()) ++positional_;
    }
    has_plain_results_ =
        std::ranges::all_of(op_.schema().returns(), [](const c10::Argument& result) {
          const Kind kind = kind_of(*result.real_type());
          return kind == Kind::kTensor || kind == Kind::kTensors ||
                 result.real_type()->kind() == c10::TypeKind::IntType;
        });
  }

  const py::object& general() const { return general_; }

  PyObject* operator()(PyObject* args, PyObject* kwargs) const {
    torch::jit::Stack stack;
    if (!has_plain_results_ || at::impl::torch_function_mode_enabled() ||
        !bind(args, kwargs, stack)) {
      return PyObject_Call(general_.ptr(), args, kwargs);
    }
    {
      // A tensor that loses its last owner in C++ takes the GIL, so these let go once it is held.
      c10::SmallVector<at::Tensor, 8> arguments;
      for (const c10::IValue& value : stack) {
        if (value.isTensor()) arguments.push_back(value.toTensor());
      }
      const py::gil_scoped_release others_may_run;
      op_.callBoxed(stack);
    }
    if (stack.empty()) Py_RETURN_NONE;
    if (stack.size() == 1) return to_python(std::move(stack[0])).release().ptr();
    py::tuple results(stack.size());
    for (std::size_t i = 0; i < stack.size(); ++i) results[i] = to_python(std::move(stack[i]));
    return results.release().ptr();
  }

 private:
  struct Parameter {
    py::object name;
    Kind kind;
    bool takes_none;
    std::optional<c10::IValue> default_value;
  };

  bool bind(PyObject* args, PyObject* kwargs, torch::jit::Stack& stack) const {
    const Py_ssize_t given = PyTuple_GET_SIZE(args);
    if (given > positional_) return false;
    Py_ssize_t keywords_left = kwargs != nullptr ? PyDict_GET_SIZE(kwargs) : 0;
    stack.resize(parameters_.size());
    for (Py_ssize_t i = 0; i < std::ssize(parameters_); ++i) {
      const Parameter& parameter = parameters_[i];
      PyObject* object = i < given ? PyTuple_GET_ITEM(args, i) : nullptr;
      if (object == nullptr && keywords_left > 0) {
        object = PyDict_GetItem(kwargs, parameter.name.ptr());
        if (object != nullptr) --keywords_left;
      }
      if (object == nullptr) {
        if (!parameter.default_value) return false;
        stack[i] = *parameter.default_value;
      } else if (object == Py_None ? !parameter.takes_none
                                   : !read(parameter.kind, object, stack[i])) {
        return false;
      }
    }
    return keywords_left == 0;
  }

  c10::OperatorHandle op_;
  py::object general_;
  std::vector<Parameter> parameters_;
  Py_ssize_t positional_ = 0;
  bool has_plain_results_;
};

PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  // py::cast would look the type up by its name.
  auto* const instance = reinterpret_cast<py::detail::instance*>(self);
  const auto* direct = instance->get_value_and_holder().value_ptr<DirectCall>();
  TORCH_CHECK_TYPE(direct != nullptr, "DirectCall is not initialised");
  return (*direct)(args, kwargs);
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind_direct_call(py::module_& module) {
  const py::custom_type_setup callable(
      [](PyHeapTypeObject* type) { type->ht_type.tp_call = call; });
  py::class_<DirectCall>(module, "DirectCall", callable)
      .def(py::init<const std::string&, const std::string&, py::object>())
      // It takes the place of `general` in an operator object, whose hash must not change.
      .def("__hash__", [](const DirectCall& self) { return py::hash(self.general()); })
      .def("__getattr__", [](const DirectCall& self, const py::str& name) {
        return py::getattr(self.general(), name);
      });
}

}  // namespace foothill::npu
