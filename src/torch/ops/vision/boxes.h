// Upright boxes, as the operators of object detection take them.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

inline constexpr Dtypes kCoordinates = {at::kFloat, at::kHalf};
/// For counts and sides that are arguments, and that no input bounds.
inline constexpr std::int64_t kMaxCount = 1 << 20;
inline constexpr std::int64_t kMaxSide = 1 << 14;

/// In float32. The last dimension of each member is x and y.
struct Boxes {
  Tensor low, high;

  static Boxes from_corners(const Tensor& rows) {
    const Tensor wide = rows.to(at::kFloat);
    return {wide.narrow(-1, 0, 2), wide.narrow(-1, 2, 2)};
  }
  static Boxes from_centres(const Tensor& centre, const Tensor& size) {
    return {centre.sub(size, 0.5), centre.add(size, 0.5)};
  }
  Tensor size() const { return high.sub(low); }
  Tensor centre() const { return high.add(low).mul(0.5); }
};

inline Tensor box_rows(const Call& call, const char* name, Dtypes dtypes = kCoordinates) {
  return call.shaped(name, {}, {{call.tensor(name, dtypes, 2).sym_size(0), 4}});
}

}  // namespace foothill::npu
