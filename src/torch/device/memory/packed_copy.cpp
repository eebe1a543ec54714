#include "torch/device/memory/packed_copy.h"

#include <algorithm>

#include "torch/device/memory/format.h"

namespace foothill::npu {
namespace {

thread_local const FrozenWeights* frozen_weights = nullptr;

}  // namespace

bool is_packed_once(const at::Tensor& weight) {
  return is_nz(format_of(weight)) || (frozen_weights != nullptr && frozen_weights->holds(weight));
}

FrozenWeights::FrozenWeights(c10::ArrayRef<at::Tensor> weights) : outer_(frozen_weights) {
  storages_.reserve(weights.size());
  for (const at::Tensor& weight : weights) {
    storages_.push_back(weight.storage().unsafeGetStorageImpl());
  }
  std::ranges::sort(storages_);
  frozen_weights = this;
}

FrozenWeights::~FrozenWeights() { frozen_weights = outer_; }

bool FrozenWeights::holds(const at::Tensor& weight) const {
  return std::ranges::binary_search(storages_, weight.storage().unsafeGetStorageImpl());
}

}  // namespace foothill::npu
