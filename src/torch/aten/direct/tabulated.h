#pragma once

#include "torch/device/fallback/direct.h"

namespace foothill::npu::direct {

/// A kernel for any pointwise operator of one 16-bit tensor. The CPU's kernel is run once on all
/// 65,536 values, and each element is then looked up.
DirectResults tabulated(const DirectCall& call);

}  // namespace foothill::npu::direct
