#include "bindings/distributed.h"

#include <torch/csrc/utils/pybind.h>

#include <iostream>

#include "torch/distributed/hccl.h"

namespace foothill::npu {

void bind_distributed(pybind11::module_& module) {
  namespace py = pybind11;
  constexpr std::int64_t kHcclMegabytes = 200;  // Upstream's default for HCCL_BUFFSIZE.
  py::module_::import("torch.distributed");     // It binds the base class.
  // Gloo's destructor joins threads that may be waiting for the interpreter.
  py::class_<HcclBackend, c10::intrusive_ptr<HcclBackend>>(
      module, "ProcessGroupHCCL", py::type::of<c10d::Backend>(),
      py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](c10::intrusive_ptr<c10d::Backend> gloo, std::uint64_t machine,
                       std::int64_t buffer_megabytes) {
             return c10::make_intrusive<HcclBackend>(std::move(gloo), machine, buffer_megabytes);
           }),
           py::arg("gloo"), py::arg("machine") = 0, py::arg("buffer_megabytes") = kHcclMegabytes)
      .def("_withdraw", &HcclBackend::withdraw)
      .def("_withdraw_send", &HcclBackend::withdraw_send)
      .def("_withdraw_recv", &HcclBackend::withdraw_recv)
      .def(
          "get_hccl_comm_name",
          [](const HcclBackend& backend, int /*rank*/, bool /*init_comm*/) {
            return backend.getGroupUid();
          },
          py::arg("rankid"), py::arg("init_comm") = true);
  module.attr("HCCL_MEGABYTES") = kHcclMegabytes;
  module.def("report_pending_failures", [] { report_pending_failures(); });
  module.def("mute_cout",
             [](bool muted) { std::cout.clear(muted ? std::ios::failbit : std::ios::goodbit); });
}

}  // namespace foothill::npu
