#include "bindings/distributed.h"

#include <torch/csrc/utils/pybind.h>

#include "torch/distributed/hccl.h"

namespace foothill::npu {

void bind_distributed(pybind11::module_& module) {
  namespace py = pybind11;
  // Gloo's destructor joins threads that may be waiting for the interpreter.
  py::class_<HcclBackend, c10::intrusive_ptr<HcclBackend>>(
      module, "ProcessGroupHCCL", py::module_::import("torch._C._distributed_c10d").attr("Backend"),
      py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](c10::intrusive_ptr<c10d::Backend> gloo) {
        return c10::make_intrusive<HcclBackend>(std::move(gloo));
      }))
      .def(
          "get_hccl_comm_name",
          [](const HcclBackend& backend, int /*rank*/, bool /*init_comm*/) {
            return backend.getGroupUid();
          },
          py::arg("rankid"), py::arg("init_comm") = true);
}

}  // namespace foothill::npu
