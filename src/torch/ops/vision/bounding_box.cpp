// Boxes relative to anchors. Faster R-CNN's count pixels, so a box from 1 to 3 is 3 wide.

#include <ATen/ops/cat.h>

#include <cmath>

#include "torch/ops/core/operator.h"
#include "torch/ops/vision/boxes.h"

namespace foothill::npu::bounding_box_ops {
namespace {

/// The four arguments whose names start with `prefix`.
Tensor four_reals(const Call& call, const char* prefix) {
  Tensor values = call.empty({4}, at::kFloat);
  for (int i = 0; i < 4; ++i) {
    const std::string name = c10::str(prefix, i);
    const double value = call.real(name.c_str());
    call.require(!c10::overflows<float>(value), name, " must fit float32, but got ", value);
    values.select(0, i).fill_(value);
  }
  return values;
}

Results encode_boxes(const Call& call) {
  const Tensor rows = box_rows(call, "anchor_box");
  const auto anchors = Boxes::from_corners(rows);
  const auto truth =
      Boxes::from_corners(call.shaped("ground_truth_box", kCoordinates, {rows.sym_sizes()}));
  const Tensor size = anchors.size().add(1);
  const Tensor deltas = at::cat(
      {truth.centre().sub(anchors.centre()).div(size), truth.size().add(1).div(size).log()}, 1);
  return {deltas.sub(four_reals(call, "means")).div(four_reals(call, "stds")).to(rows.dtype())};
}

Results decode_boxes(const Call& call) {
  const Tensor rows = box_rows(call, "rois");
  const auto anchors = Boxes::from_corners(rows);
  const Tensor deltas = call.shaped("deltas", kCoordinates, {rows.sym_sizes()})
                            .mul(four_reals(call, "stds"))
                            .add(four_reals(call, "means"));
  const Integers image = call.integers("max_shape", 1);
  call.require(image.size() == 2, "max_shape must be [height, width], but got ",
               c10::IntArrayRef(image));
  const double clip = call.real("wh_ratio_clip");
  call.require(clip > 0, "wh_ratio_clip must be positive, but got ", clip);
  const double max_growth = std::abs(std::log(clip));
  const Tensor size = anchors.size().add(1);
  const auto boxes = Boxes::from_centres(
      anchors.centre().addcmul(size, deltas.narrow(1, 0, 2)),
      size.mul(deltas.narrow(1, 2, 2).clamp(-max_growth, max_growth).exp()).sub(1));
  const Tensor corners = at::cat({boxes.low, boxes.high}, 1);
  for (int i = 0; i < 4; ++i) corners.select(1, i).clamp_(0, image[1 - i % 2] - 1);
  return {corners.to(rows.dtype())};
}

Results encode_yolo_boxes(const Call& call) {
  constexpr double kEpsilon = 1e-6;
  const Tensor rows = box_rows(call, "self");
  call.require(rows.sym_size(0) <= 20480, "self may have 20480 boxes, but got ", rows.sym_size(0));
  const auto anchors = Boxes::from_corners(rows);
  const auto truth =
      Boxes::from_corners(call.shaped("gt_bboxes", kCoordinates, {rows.sym_sizes()}));
  const Tensor stride = call.shaped("stride", {at::kInt}, {{rows.sym_size(0)}}).unsqueeze(1);
  const Tensor shift = truth.centre().sub(anchors.centre()).div(stride).add(0.5);
  const Tensor growth = truth.size().div(anchors.size()).clamp_min(kEpsilon).log();
  return {at::cat({shift.clamp(kEpsilon, 1 - kEpsilon), growth}, 1).to(rows.dtype())};
}

/// Flags the anchors of each cell that holds the centre of a box.
Results anchor_flags(const Call& call) {
  const Tensor centres = Boxes::from_corners(box_rows(call, "self")).centre();
  const Integers grid = call.integers("featmap_size", 1, kMaxSide);
  const Integers stride = call.integers("stride", 1);
  call.require(grid.size() == 2 && stride.size() == 2,
               "featmap_size and stride must have 2 values, but got ", grid.size(), " and ",
               stride.size());
  const Tensor flags =
      call.zeros({grid[0] * grid[1], call.integer("num_base_anchors", 1, kMaxSide)}, at::kByte);
  if (call.has_values()) {
    const auto cell = [&](int axis) {
      const Tensor along = centres.select(1, axis).div(stride[axis]).floor().to(at::kLong);
      call.check_range("the cell of each centre in self", integers_of(along), 0,
                       grid[1 - axis] - 1);
      return along;
    };
    flags.index_fill_(0, cell(0).add(cell(1), grid[1]), 1);
  }
  return {flags.flatten()};
}

const Operators kOperators{
    {.schema = "npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, float means0, "
               "float means1, float means2, float means3, float stds0, float stds1, float stds2, "
               "float stds3) -> Tensor",
     .run = encode_boxes},
    {.schema = "npu_bounding_box_decode(Tensor rois, Tensor deltas, float means0, float means1, "
               "float means2, float means3, float stds0, float stds1, float stds2, float stds3, "
               "int[1] max_shape, float wh_ratio_clip) -> Tensor",
     .run = decode_boxes},
    {.schema = "npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, "
               "bool performance_mode=False) -> Tensor",
     .run = encode_yolo_boxes,
     .ignores = "performance_mode",
     .notes = "`performance_mode` only allows a chip to be less accurate."},
    {.schema = "npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, "
               "int num_base_anchors) -> Tensor",
     .run = anchor_flags},
};

}  // namespace
}  // namespace foothill::npu::bounding_box_ops
