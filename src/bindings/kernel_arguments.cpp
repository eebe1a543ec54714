#include "bindings/kernel_arguments.h"

#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <string>

#include "torch/device/fallback/host_aliases.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/hazards/stream_order.h"
#include "torch/device/memory/storage.h"

namespace foothill::npu {

void bind_kernel_arguments(pybind11::module_& module) {
  module.def("host_alias", [](const std::string& kernel, const at::Tensor& tensor) {
    begin_call();
    check_order(kernel, tensor);
    return HostAliases(tensor.device()).to_host(tensor);
  });
  // Unlike data_ptr, it leaves a weight that is only read its packed copy.
  module.def("storage_address", [](const at::Tensor& tensor) {
    return std::bit_cast<std::uintptr_t>(tensor.storage().data());
  });
  module.def("note_written", [](const at::Tensor& tensor) {
    drop_packed_copies(tensor.storage());
    note_write(tensor);
  });
}

}  // namespace foothill::npu
