// The operands of a quantised matmul: codes, perhaps packed, and the scales of their blocks.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/quantize/decoding_matmul.h"
#include "torch/ops/core/call.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu {

/// Upstream's test, which decides the shape of the product.
bool is_transposed(const at::Tensor& tensor);

/// What the last two dimensions of a tensor stand for.
struct QuantOperand {
  at::Tensor tensor;
  Code code;
  /// Whether it is the transposed view of a dense tensor. Four-bit codes are then packed along its
  /// second last dimension.
  bool transposed;
  c10::SymInt rows;
  c10::SymInt columns;

  bool is_packed() const { return traits(code).bits == 4; }
  /// For integer codes.
  MatrixStack stack() const;
};

/// `dtype` is the argument that says what a tensor of bytes holds.
QuantOperand checked_operand(const Call& check, const char* argument, const at::Tensor& tensor,
                             std::optional<std::int64_t> dtype);

/// The grid of scales for each matrix of an operand.
class GridStack {
 public:
  GridStack() = default;
  /// `scale` is `(..., block rows, block columns)`, with the operand's batch or with none. Its
  /// grids cover the operand's transpose if `transposed`.
  GridStack(const at::Tensor& scale, BlockShape block, bool transposed = false);
  /// For an MX scale, which has pairs of blocks along `axis`, -2 or -1, of the operand.
  static GridStack mx(const at::Tensor& scale, std::int64_t axis, bool transposed);

  /// `position` is in the operand's own batch.
  Grid at(std::int64_t position) const;

 private:
  std::vector<float> values_;
  Grid first_;
  std::int64_t step_ = 0;
};

/// The matrices of an operand of small floats, with grids that cover them as they are stored.
class ScaledStack {
 public:
  ScaledStack(const QuantOperand& operand, GridStack scales);

  /// The matrix at a flat position of `batch`, which the operand's own batch broadcasts to.
  ScaledCodes at(c10::IntArrayRef batch, std::int64_t position) const;

 private:
  MatrixStack bytes_;
  GridStack scales_;
  Code code_;
  bool transposed_;
};

}  // namespace foothill::npu
