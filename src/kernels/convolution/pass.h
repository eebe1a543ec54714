// What the algorithms of convolution share.

#pragma once

#include <cstdint>

#include "foothill/context.h"
#include "kernels/convolution/shape.h"
#include "kernels/table.h"

namespace foothill::convolution {

/// A convolution or its transpose: from a source, through the weights, to a target.
struct Pass {
  const Convolution& shape;
  bool transposed;
  Elements source;
  const KernelTable& table;
  const Context& context;

  std::int64_t source_channels() const {
    return transposed ? shape.output_channels : shape.input_channels;
  }
  std::int64_t target_channels() const {
    return transposed ? shape.input_channels : shape.output_channels;
  }
  std::int64_t source_size(int axis) const {
    return transposed ? shape.axes[axis].output : shape.axes[axis].input;
  }
  std::int64_t target_size(int axis) const {
    return transposed ? shape.axes[axis].input : shape.axes[axis].output;
  }
  std::int64_t source_pixels() const {
    return transposed ? shape.output_pixels() : shape.input_pixels();
  }
  std::int64_t target_pixels() const {
    return transposed ? shape.input_pixels() : shape.output_pixels();
  }

  /// Where a channel starts in the first image.
  std::int64_t source_start(std::int64_t group, std::int64_t channel) const {
    return (group * source_channels() + channel) * source_pixels();
  }
  std::int64_t target_start(std::int64_t group, std::int64_t channel) const {
    return (group * target_channels() + channel) * target_pixels();
  }

  /// Where the taps between two channels start.
  std::int64_t weight_start(std::int64_t group, std::int64_t from, std::int64_t to) const {
    const std::int64_t row = group * shape.output_channels + (transposed ? from : to);
    return (row * shape.input_channels + (transposed ? to : from)) * shape.taps();
  }

  /// On one core, by the direct method and the type's own microkernel.
  double cycles() const;
  const Microkernel& kernel() const { return table.gemm.family(shape.dtype, shape.dtype).tiled; }
};

/// What a pass needs to compute its target.
struct Operands {
  Elements weights;
  const float* bias;  ///< With kSpareFloats to spare.
  void* target;
};

/// The size of the pieces in which `total` is best cut, where each piece makes `tasks` tasks that
/// cost as much as `overhead` more of it. It is a multiple of `step`, and about `limit` at most.
std::int64_t balanced_piece(std::int64_t total, std::int64_t limit, std::int64_t step,
                            std::int64_t overhead, std::int64_t tasks, int threads);

}  // namespace foothill::convolution
