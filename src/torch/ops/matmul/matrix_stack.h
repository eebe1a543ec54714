// Batches of matrices in tensors, and their product.

#pragma once

#include "foothill/matmul.h"
#include "torch/ops/core/call.h"

namespace foothill::npu {

/// The axis along which each element of an int32 tensor holds eight int4 values.
enum class Packing : std::uint8_t { kNone, kLastAxis, kSecondLastAxis };

/// The last two dimensions of a tensor as matrices that a kernel can read. The tensor is copied
/// only if its strides do not allow that. A quint4x2 matrix must need no copy, and start at a whole
/// byte.
class MatrixStack {
 public:
  explicit MatrixStack(const Tensor& tensor, Packing packing = Packing::kNone);

  const Tensor& tensor() const { return tensor_; }
  std::int64_t count() const;
  /// The matrix at a flat position of `batch`, a shape that the tensor's own batch broadcasts to.
  Matrix at(c10::IntArrayRef batch, std::int64_t position) const;
  /// That matrix's flat position in the tensor's own batch.
  std::int64_t own_position(c10::IntArrayRef batch, std::int64_t position) const;
  /// All matrices as one, if their rows are evenly spaced.
  std::optional<Matrix> as_one() const;

 private:
  Tensor tensor_;
  Matrix first_;
  std::int64_t values_per_element_ = 1;
};

/// The dimensions before the last two.
inline c10::IntArrayRef batch_of(const Tensor& tensor) {
  return tensor.sizes().slice(0, tensor.dim() - 2);
}

/// How far apart the rows of a bias `(batch, 1, n)` lie. 0 for `(n,)`, or for no bias.
inline std::int64_t batch_stride_of(const Tensor& bias) {
  return bias.defined() && bias.dim() == 3 && bias.size(0) > 1 ? bias.stride(0) : 0;
}

using PackedStack = std::vector<PackedMatrix>;

/// The kept, packed copy of NZ weights. Null for other formats, or if `out` is too short to gain.
std::shared_ptr<const PackedStack> packed_weights(const MatrixStack& right, const Tensor& out,
                                                  const Context& context);

using ProductJob = void(std::int64_t position, const MutableMatrix& target, const Context& where);

/// Shares out a job of about `cycles` for each `rows` rows of the contiguous `out`.
void for_each_product(const Tensor& out, std::int64_t rows, double cycles,
                      c10::function_ref<ProductJob> job);

/// Fills `out`, whose rows are contiguous. An int8 or float right operand in the NZ format is
/// packed once, and that copy serves until something writes to it. `bias` joins the epilogue: int32
/// before the scales, and a float after. So does `addend`, which has contiguous rows as long as
/// those of `out`, and broadcasts to it.
void multiply_stacks(const MatrixStack& left, const MatrixStack& right, const Tensor& out,
                     Epilogue epilogue = {}, const Tensor& bias = {}, const Tensor& addend = {});

}  // namespace foothill::npu
