#include "bindings/fused_loop.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>

#include "torch/aten/fused_loop.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {
namespace fused_loop_binding {
namespace {

namespace py = pybind11;
using fusion::Sink;

using Instructions = std::vector<std::tuple<std::string, std::vector<int>, c10::ScalarType>>;
using Inputs = std::vector<std::tuple<c10::ScalarType, std::int64_t, std::string>>;
using Outputs = std::vector<std::tuple<int, Sink, c10::ScalarType, std::vector<std::int64_t>>>;

/// If pybind11 knew the loop itself, a dispatch mode would get that object in place of a capsule.
struct Handle {
  c10::intrusive_ptr<FusedLoop> loop;
};

Handle make_loop(const Instructions& listing, const Inputs& reads, const Outputs& writes,
                 std::optional<bool> exact_gelu) {
  std::vector<fusion::Instruction> instructions;
  std::vector<fusion::Result> results;
  std::vector<FusedLoop::Input> inputs;
  std::vector<FusedLoop::Output> outputs;
  for (const auto& [name, operands, precision] : listing) {
    instructions.emplace_back(name, operands, kernel_dtype(precision));
  }
  for (const auto& [dtype, rank, reader] : reads) inputs.push_back({dtype, rank, reader});
  for (const auto& [value, sink, dtype, order] : writes) {
    results.push_back({value, sink});
    outputs.push_back({dtype, order});
  }
  return {
      c10::make_intrusive<FusedLoop>(fusion::Program(std::move(instructions), std::move(results)),
                                     std::move(inputs), std::move(outputs), exact_gelu)};
}

/// A list of the outputs, or None if the loop does not accept the tensors.
py::object call_loop(const Handle& handle, const py::tuple& given,
                     const std::vector<double>& numbers) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(given.size());
  for (const py::handle object : given) {
    if (!THPVariable_CheckExact(object.ptr())) return py::none();
    tensors.push_back(THPVariable_Unpack(object.ptr()));
  }
  if (!handle.loop->accepts(tensors)) return py::none();
  std::vector<at::Tensor> results;
  {
    const py::gil_scoped_release others_may_run;
    results = handle.loop->call(tensors, numbers);
  }
  return py::cast(std::move(results));
}

}  // namespace
}  // namespace fused_loop_binding

void bind_fused_loop(pybind11::module_& module) {
  using fusion::Sink;
  pybind11::enum_<Sink>(module, "Sink")
      .value("ELEMENTS", Sink::kElements)
      .value("COLUMN_SUMS", Sink::kColumnSums)
      .value("COLUMN_MEANS", Sink::kColumnMeans)
      .value("SUM", Sink::kSum)
      .value("MEAN", Sink::kMean);
  pybind11::class_<fused_loop_binding::Handle>(module, "FusedLoop")
      .def(pybind11::init(&fused_loop_binding::make_loop))
      .def("run", &fused_loop_binding::call_loop);
}

}  // namespace foothill::npu
