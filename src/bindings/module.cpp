// foothill._C. Importing it registers the operators; the rest is what torch.npu cannot reach
// through PyTorch's own bindings.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>

#include "chip/chip.h"
#include "chip/machine.h"
#include "torch/device/generator.h"
#include "torch/device/install.h"
#include "torch/device/runtime.h"

namespace foothill::npu {
namespace {

namespace py = pybind11;

void bind_machine(py::module_& module) {
  py::class_<Chip>(module, "Chip")
      .def_readonly("name", &Chip::name)
      .def_readonly("soc_version", &Chip::soc_version)
      .def_readonly("cube_cores", &Chip::cube_cores)
      .def_readonly("vector_cores", &Chip::vector_cores)
      .def_readonly("l2_bytes", &Chip::l2_bytes);
  module.def("current_chip", current_chip, py::return_value_policy::reference);
  module.def("device_count", device_count);
  module.def("device_capacity", device_capacity);
}

void bind_runtime(py::module_& module) {
  module.def("install", install);
  module.def("initialize", initialize);
  module.def("is_initialized", is_initialized);
  module.def("is_in_bad_fork", is_in_bad_fork);
  module.def("current_device", current_device);
  module.def("set_current_device", set_current_device);
  module.def("default_generator", [](c10::DeviceIndex device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(device)));
  });
}

}  // namespace
}  // namespace foothill::npu

PYBIND11_MODULE(_C, module) {
  pybind11::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  foothill::npu::bind_machine(module);
  foothill::npu::bind_runtime(module);
}
