// Tensors whose bytes are not their values: lazily negated or conjugated views, and the zero
// tensors that have no bytes at all.

#pragma once

namespace foothill::npu {

/// Gives each of Foothill's operators plain tensors in their place, and copies back what it writes.
///
/// PyTorch's own fallback takes the first result for the written argument without looking. For an
/// operator that returns nothing, that is a dead slot of the stack, whose tensor it releases again.
void install_lazy_views();

}  // namespace foothill::npu
