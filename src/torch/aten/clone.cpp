// clone, which keeps a tiled storage format where a chip does.

#include <ATen/ops/clone_native.h>
#include <torch/library.h>

#include "torch/device/memory/format.h"
#include "torch/device/memory/memory_format.h"

namespace foothill::npu {
namespace {

/// Whether a chip copies the tiles of `self` as they lie, as it does for whole matrices or for a
/// run of rows. It takes any other view through the base format.
bool is_copied_in_tiles(const at::Tensor& self) {
  if (self.dim() < 2 || !self.is_contiguous()) return false;
  if (!self.is_view() || self.strides() == self._base().strides()) return true;
  const c10::IntArrayRef base = self._base().sizes();
  return is_nz(format_of(self)) && base.size() >= 2 &&
         self.sizes().slice(self.dim() - 2) == base.slice(base.size() - 2);
}

at::Tensor clone_with_format(const at::Tensor& self,
                             std::optional<c10::MemoryFormat> memory_format) {
  at::Tensor copy = at::native::clone(self, without_channels_last(memory_format));
  const Format format = format_of(self);
  if (!is_base(format) && is_copied_in_tiles(self)) set_format(copy, format);
  return copy;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("clone", TORCH_FN(clone_with_format)); }

}  // namespace foothill::npu
