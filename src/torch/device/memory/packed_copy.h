#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace foothill::npu {

std::shared_ptr<const void> untyped_packed_copy(
    const at::Tensor& view, std::int64_t kind,
    c10::function_ref<std::shared_ptr<const void>()> build);

/// The T that `build()` returns, kept on the storage of `view` until something writes to it. Null
/// where a write could go unseen: while one is under way, and once a raw pointer has been taken.
///
/// Copies are told apart by the view's offset, sizes, strides and dtype, and by `kind`, which must
/// determine T. `build` runs under the storage's lock and must read through const_data_ptr().
/// A copy is not device memory, so T must not hold npu tensors.
template <class T, class Build>
std::shared_ptr<const T> packed_copy(const at::Tensor& view, std::int64_t kind, Build&& build) {
  return std::static_pointer_cast<const T>(untyped_packed_copy(
      view, kind, [&]() -> std::shared_ptr<const void> { return std::make_shared<T>(build()); }));
}

std::size_t count_packed_copies(const at::Tensor& tensor);

/// Whether a matmul should keep this weight packed: it is FRACTAL_NZ, or frozen.
bool is_packed_once(const at::Tensor& weight);

/// While one lives, this thread's matmuls keep these weights packed, whatever their format.
class FrozenWeights {
 public:
  explicit FrozenWeights(c10::ArrayRef<at::Tensor> weights);
  ~FrozenWeights();
  FrozenWeights(const FrozenWeights&) = delete;
  FrozenWeights& operator=(const FrozenWeights&) = delete;

  bool holds(const at::Tensor& weight) const;

 private:
  std::vector<const c10::StorageImpl*> storages_;  // Sorted.
  const FrozenWeights* outer_;
};

}  // namespace foothill::npu
