// Batches of matrices in tensors, and their product.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <memory>
#include <vector>

#include "foothill/matmul.h"
#include "torch/ops/core/call.h"

namespace foothill::npu {

/// The axis along which each element of an int32 tensor holds eight int4 values.
enum class Packing : std::uint8_t { kNone, kLastAxis, kSecondLastAxis };

/// The last two dimensions of a tensor as matrices that a kernel can read. The tensor is copied
/// only if its strides do not allow that.
class MatrixStack {
 public:
  explicit MatrixStack(const at::Tensor& tensor, Packing packing = Packing::kNone);

  const at::Tensor& tensor() const { return tensor_; }
  std::int64_t count() const;
  /// The matrix at a flat position of `batch`, a shape that the tensor's own batch broadcasts to.
  Matrix at(c10::IntArrayRef batch, std::int64_t position) const;
  /// That matrix's flat position in the tensor's own batch.
  std::int64_t own_position(c10::IntArrayRef batch, std::int64_t position) const;
  /// All matrices as one, if their rows are evenly spaced.
  std::optional<Matrix> as_one() const;

 private:
  at::Tensor tensor_;
  Matrix first_;
  std::int64_t values_per_element_ = 1;
};

/// The dimensions before the last two.
inline c10::IntArrayRef batch_of(const at::Tensor& tensor) {
  return tensor.sizes().slice(0, tensor.dim() - 2);
}

/// The broadcast batch of two operands, then `rows` and `columns`.
c10::SymDimVector product_shape(const Call& check, const at::Tensor& x1, const at::Tensor& x2,
                                const c10::SymInt& rows, const c10::SymInt& columns);

using PackedStack = std::vector<PackedMatrix>;

/// The kept, packed copy of NZ weights. Null for other formats, or if `out` is too short to gain.
std::shared_ptr<const PackedStack> packed_weights(const MatrixStack& right, const at::Tensor& out,
                                                  const Context& context);

/// An Epilogue whose biases may differ from one matrix of the output to the next.
struct BatchEpilogue {
  Epilogue first = {};
  std::int64_t bias_stride = 0;  ///< In elements.
};

/// Takes a bias `(n,)` or `(batch, 1, n)`, if defined: int32 before the scales, and a float after.
void set_bias(BatchEpilogue& epilogue, const at::Tensor& bias);

/// Fills `out`, whose rows are contiguous. An int8 or float right operand in the NZ format is
/// packed once, and that copy serves until something writes to it.
void multiply_stacks(const MatrixStack& left, const MatrixStack& right, const at::Tensor& out,
                     const BatchEpilogue& epilogue = {});

}  // namespace foothill::npu
