#include "bindings/hazards.h"

#include "support/hazards.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/runtime/streams.h"

namespace foothill::npu {
namespace {

void report_hazard_in_python(const Hazard& hazard) {
  if (Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  // Not a guarded static: an import gives up the GIL to threads that could then wait for the guard.
  static pybind11::handle report;
  if (!report) {
    report =
        pybind11::object(pybind11::module_::import("foothill._hazards.attribution").attr("report"))
            .release();
  }
  report(hazard.kind, hazard.op, hazard.reason, hazard.remedy);
}

}  // namespace

void bind_hazards(pybind11::module_& module) {
  set_reporter(report_hazard_in_python);
  module.def("current_checks", [] { return name(current_checks()); });
  module.def("use_checks", use_checks);
  module.def("own_work_made_node", CompositeScope::made_node);
  module.def("order_all_streams", synchronize_all_devices);
}

}  // namespace foothill::npu
