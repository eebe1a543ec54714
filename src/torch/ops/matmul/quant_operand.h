// The operands of a quantised matmul: codes, perhaps packed, and their scales.

#pragma once

#include "kernels/quantize/scaled_matmul.h"
#include "torch/ops/matmul/matmul_arguments.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu {

/// What the last two dimensions of a tensor stand for.
struct QuantOperand {
  Tensor tensor;
  Code code;
  /// Whether it is stored as its transpose. Four-bit codes are then packed along its second last
  /// dimension.
  bool transposed;
  c10::SymInt rows = tensor.sym_size(-2) * (transposed ? codes_per_element() : 1);
  c10::SymInt columns = tensor.sym_size(-1) * (transposed ? 1 : codes_per_element());

  std::int64_t codes_per_element() const;
  /// For integer codes.
  MatrixStack stack() const;
  /// The codes as int8, in the order in which they are stored.
  Tensor stored_bytes() const;
};

/// The scales that the chip finds in 64-bit words, or in floats once it has made words of them.
/// None for an undefined tensor.
std::vector<float> quant_param_scales(const Tensor& params);
/// The same for offsets.
std::vector<float> quant_param_offsets(const Tensor& params);
/// The scales in 64-bit words as a float32 tensor, also for the Meta kernel.
Tensor unpacked_scales(const Call& call, const Tensor& words);

/// A view in which a single value is broadcast.
inline Vector broadcast_view(const std::vector<float>& values) {
  return {values.empty() ? nullptr : values.data(), DType::kFloat32, values.size() == 1 ? 0 : 1};
}

/// The grid of scales for each matrix of an operand.
class GridStack {
 public:
  GridStack() = default;
  /// `scale` is `(..., block rows, block columns)`, with the operand's batch or with none. Its
  /// grids cover the operand's transpose if `transposed`.
  GridStack(const Tensor& scale, BlockShape block, bool transposed = false);
  /// For an MX scale, which has pairs of blocks along `axis`, -2 or -1, of the operand.
  static GridStack mx(const Tensor& scale, std::int64_t axis, bool transposed);

  /// `position` is in the operand's own batch.
  Grid at(std::int64_t position) const;

 private:
  std::vector<float> values_;
  Grid first_;
  std::int64_t step_ = 0;
};

/// The matrices of an operand of small floats, with grids that cover them as they are stored.
struct ScaledStack {
  const QuantOperand& operand;
  GridStack scales;
  MatrixStack bytes{operand.stored_bytes()};

  /// The matrix at a flat position of `batch`, which the operand's own batch broadcasts to.
  ScaledCodes at(c10::IntArrayRef batch, std::int64_t position) const;
};

}  // namespace foothill::npu
