// Operators of object detection: overlaps of boxes, box codes, suppression and RoI align.

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/no_derivative.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::detection {
namespace {

constexpr Dtypes kCoordinates = {at::kFloat, at::kHalf};
/// For sizes that are arguments, and that no input bounds.
constexpr std::int64_t kMostCount = 1 << 20;
constexpr std::int64_t kMostSide = 1 << 14;

/// Upright boxes in float32. The last dimension of each member is x and y.
struct Boxes {
  Tensor low;
  Tensor high;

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

Tensor area_of(const Tensor& size) { return size.select(-1, 0).mul(size.select(-1, 1)); }

/// The sides of the intersection, which are negative where there is none.
Tensor shared_size(const Boxes& a, const Boxes& b) {
  return a.high.minimum(b.high).sub(a.low.maximum(b.low));
}

Tensor box_rows(const Call& call, const char* name, Dtypes dtypes = kCoordinates) {
  const Tensor boxes = call.tensor(name, dtypes, 2);
  return call.shaped(name, {}, {{boxes.sym_size(0), 4}});
}

// Overlaps.

/// Each side is 0.01 longer in the areas. Only the Ascend 950 lengthens the intersection's too,
/// and the others work in float16.
Results iou(const Call& call) {
  constexpr double kMargin = 0.01;
  const bool is_950 = is_chip(Generation::k950);
  const Tensor boxes = box_rows(call, "bboxes", kFloats);
  const c10::ScalarType inner = is_950 ? boxes.scalar_type() : at::kHalf;
  const auto a = Boxes::from_corners(boxes.to(inner).unsqueeze(0));
  const auto b = Boxes::from_corners(box_rows(call, "gtboxes", kFloats).to(inner).unsqueeze(1));
  const Tensor shared = area_of(shared_size(a, b).add(is_950 ? kMargin : 0).clamp_min(0));
  Tensor whole = area_of(b.size().add(kMargin));
  if (call.mode("mode", {0, 1}) == 0) whole = whole.add(area_of(a.size().add(kMargin))).sub(shared);
  return {shared.div(whole).to(inner).to(boxes.scalar_type()).contiguous()};
}

/// CIoU's gradient holds a factor constant, which a second derivative would lose.
Tensor with_ciou_gradient(const Call& call, const Tensor& result) {
  if (!wants_gradient(call.op(), result)) return result;
  Tensor same = result.detach();
  if (is_chip(Generation::k950)) {
    refuse_gradient(c10::str(call.op(), " has no derivative on the Ascend 950"), {same}, {result});
    return same;
  }
  attach_gradient(
      call.op(), same, {result}, {},
      [](const Tensor& gradient, const Tensors& /*saved*/) { return Tensors{gradient}; },
      kNothingCaptured);
  return same;
}

enum class Penalty : std::uint8_t { kEmptyHull, kDistance, kDistanceAndAspect };

/// IoU less a penalty, for boxes that are the columns of [4, n] tensors.
template <Penalty kPenalty>
Results penalised_iou(const Call& call) {
  constexpr double kTiny = 1e-9;
  const bool crossed = call.flag("is_cross");
  const auto columns = [&](const char* name) {
    const Tensor given = call.tensor(name, kCoordinates, 2);
    return call.shaped(name, {}, {{4, given.sym_size(1)}}).t();
  };
  const Tensor self = columns("self");
  const Tensor truth = columns("gtboxes");
  if (!crossed) call.shaped("gtboxes", {}, {{4, self.sym_size(0)}});
  if (kPenalty == Penalty::kEmptyHull) {
    call.require(call.flag("trans") && !crossed && call.integer("mode") == 0,
                 "only trans=True, is_cross=False and mode=0 are supported");
  }
  if (kPenalty == Penalty::kDistanceAndAspect && is_chip(Generation::k950)) {
    TORCH_CHECK(!crossed && self.sym_size(0) % 1024 == 0, call.op(), ": the Ascend 950 needs ",
                "is_cross=False and a multiple of 1024 boxes, but got ", self.sym_size(0));
  }
  const auto boxes_of = [&](const Tensor& rows) {
    const Boxes halves = Boxes::from_corners(rows);
    return call.flag("trans") ? Boxes::from_centres(halves.low, halves.high) : halves;
  };
  const Boxes a = boxes_of(self.unsqueeze(0));
  const Boxes b = boxes_of(truth.unsqueeze(crossed ? 1 : 0));
  const Tensor shared = area_of(shared_size(a, b).clamp_min(0));
  const Tensor either = area_of(a.size()).add(area_of(b.size())).sub(shared);
  const Tensor overlap = shared.div(either.add(kTiny));
  const Tensor hull = a.high.maximum(b.high).sub(a.low.minimum(b.low));

  Tensor result;
  if (kPenalty == Penalty::kEmptyHull) {
    result = overlap.sub(area_of(hull).sub(either).div(area_of(hull).add(kTiny))).t();
  } else {
    const Tensor distance = a.centre().sub(b.centre()).square().sum(-1);
    result = overlap.sub(distance.div(hull.square().sum(-1).add(kTiny)));
  }
  if (kPenalty == Penalty::kDistanceAndAspect) {
    const auto angle = [&](const Tensor& size) {
      return size.select(-1, 0).div(size.select(-1, 1).add(kTiny)).atan();
    };
    const Tensor gap = angle(b.size()).sub(angle(a.size())).mul(2 / std::numbers::pi).square();
    // The weight is a constant to the gradient.
    result = result.sub(gap.mul(gap.div(overlap.neg().add(1).add(gap).add(kTiny)).detach()));
    result = with_ciou_gradient(call, result);
  }
  if (crossed || !call.flag("trans")) {
    report_in_backward(call.op(), result,
                       "the chip has a gradient only for trans=True and is_cross=False",
                       "Pass pairs of boxes, as centres and sizes.");
  } else if (kPenalty == Penalty::kDistanceAndAspect && !call.flag("atan_sub_flag")) {
    report_in_backward(call.op(), result,
                       "the chip's gradient reads a term that only atan_sub_flag makes it keep",
                       "Pass atan_sub_flag=True.");
  }
  const bool any_half = self.scalar_type() == at::kHalf || truth.scalar_type() == at::kHalf;
  return {result.to(any_half ? at::kHalf : at::kFloat).clone(at::MemoryFormat::Contiguous)};
}

struct Point {
  double x;
  double y;
};

/// A rectangle that is turned about its centre.
struct Rectangle {
  Point centre;
  double width;
  double height;
  double degrees;

  /// From x, y, width, height and angle.
  static Rectangle of(const float* row) { return {{row[0], row[1]}, row[2], row[3], row[4]}; }
  double area() const { return width * height; }
};

Point turned(Point point, double degrees) {
  const double angle = degrees * std::numbers::pi / 180;
  return {point.x * std::cos(angle) - point.y * std::sin(angle),
          point.x * std::sin(angle) + point.y * std::cos(angle)};
}

/// Cuts `a` by each side of `b` in turn, in the frame where `b` is upright about the origin.
double shared_area(const Rectangle& a, const Rectangle& b) {
  const Point apart{a.centre.x - b.centre.x, a.centre.y - b.centre.y};
  const double reach = (std::hypot(a.width, a.height) + std::hypot(b.width, b.height)) / 2;
  const bool may_meet = a.area() > 0 && b.area() > 0 && std::hypot(apart.x, apart.y) < reach;
  if (!may_meet) return 0;
  const Point centre = turned(apart, -b.degrees);
  std::vector<Point> polygon;
  for (const Point sign : {Point{-1, -1}, Point{1, -1}, Point{1, 1}, Point{-1, 1}}) {
    const Point arm = turned({sign.x * a.width / 2, sign.y * a.height / 2}, a.degrees - b.degrees);
    polygon.push_back({centre.x + arm.x, centre.y + arm.y});
  }
  for (int side = 0; side < 4; ++side) {
    const double edge = std::abs(side % 2 == 0 ? b.width : b.height) / 2;
    std::vector<Point> inside;
    // Kept points are turned by a quarter, which brings the next side to the right.
    for (std::size_t i = 0; i < polygon.size(); ++i) {
      const Point from = polygon[i];
      const Point to = polygon[(i + 1) % polygon.size()];
      if (from.x <= edge) inside.push_back({-from.y, from.x});
      if ((from.x <= edge) != (to.x <= edge)) {
        inside.push_back({-from.y - (to.y - from.y) * (edge - from.x) / (to.x - from.x), edge});
      }
    }
    polygon = std::move(inside);
  }
  double twice = 0;
  for (std::size_t i = 0; i < polygon.size(); ++i) {
    const Point to = polygon[(i + 1) % polygon.size()];
    twice += polygon[i].x * to.y - to.x * polygon[i].y;
  }
  return std::abs(twice) / 2;
}

double rotated_iou(const Rectangle& a, const Rectangle& b) {
  const double shared = shared_area(a, b);
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

template <double (*kMeasure)(const Rectangle&, const Rectangle&)>
Results rotated_pairs(const Call& call) {
  const Tensor self = call.tensor("self", kCoordinates, 3);
  const Tensor queries = call.tensor("query_boxes", kCoordinates, 3);
  call.shaped("self", {}, {{self.sym_size(0), self.sym_size(1), 5}});
  call.shaped("query_boxes", {}, {{self.sym_size(0), queries.sym_size(1), 5}});
  const Tensor result =
      call.empty({self.sym_size(0), self.sym_size(1), queries.sym_size(1)}, at::kFloat);
  if (call.has_values()) {
    const std::vector<float> a = floats_of(self);
    const std::vector<float> b = floats_of(queries);
    auto* next = output_data<float>(result);
    for (std::int64_t i = 0; i < self.size(0) * self.size(1); ++i) {
      const std::int64_t first = i / self.size(1) * queries.size(1);
      for (std::int64_t j = first; j < first + queries.size(1); ++j) {
        *next++ = static_cast<float>(kMeasure(Rectangle::of(&a[5 * i]), Rectangle::of(&b[5 * j])));
      }
    }
  }
  return {result.to(self.scalar_type())};
}

const Operators kOverlaps{
    {.schema = "npu_iou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", .run = iou},
    {.schema = "npu_ptiou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", .run = iou},
    {.schema = "npu_giou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, "
               "int mode=0) -> Tensor",
     .run = penalised_iou<Penalty::kEmptyHull>,
     .gradient = Autodiff{}},
    {.schema = "npu_diou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, "
               "int mode=0) -> Tensor",
     .run = penalised_iou<Penalty::kDistance>,
     .gradient = Autodiff{},
     .lacks = "mode"},
    {.schema = "npu_ciou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=True, "
               "int mode=0, bool atan_sub_flag=False) -> Tensor",
     .run = penalised_iou<Penalty::kDistanceAndAspect>,
     .gradient = Autodiff{},
     .lacks = "mode"},
    {.schema = "npu_rotated_iou(Tensor self, Tensor query_boxes, bool trans=False, int mode=0, "
               "bool is_cross=True, float v_threshold=0.0, float e_threshold=0.0) -> Tensor",
     .run = rotated_pairs<rotated_iou>,
     .lacks = "trans, mode, is_cross, v_threshold, e_threshold"},
    {.schema = "npu_rotated_overlaps(Tensor self, Tensor query_boxes, bool trans=False) -> Tensor",
     .run = rotated_pairs<shared_area>,
     .lacks = "trans"},
};

// Box codes. Faster R-CNN's count pixels, so a box from 1 to 3 is 3 wide.

/// The four arguments whose names start with `prefix`.
Tensor four_reals(const Call& call, const char* prefix) {
  Tensor values = call.empty({4}, at::kFloat);
  for (int i = 0; i < 4; ++i) values.select(0, i).fill_(call.real(c10::str(prefix, i).c_str()));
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
  TORCH_CHECK(image.size() == 2, call.op(), ": max_shape must be [height, width], but got ",
              c10::IntArrayRef(image));
  const double clip = call.real("wh_ratio_clip");
  call.require(clip > 0, "wh_ratio_clip must be positive, but got ", clip);
  const double most = std::abs(std::log(clip));
  const Tensor size = anchors.size().add(1);
  const auto boxes =
      Boxes::from_centres(anchors.centre().addcmul(size, deltas.narrow(1, 0, 2)),
                          size.mul(deltas.narrow(1, 2, 2).clamp(-most, most).exp()).sub(1));
  const Tensor corners = at::cat({boxes.low, boxes.high}, 1);
  for (int i = 0; i < 4; ++i) corners.select(1, i).clamp_(0, image[1 - i % 2] - 1);
  return {corners.to(rows.dtype())};
}

Results encode_yolo_boxes(const Call& call) {
  constexpr double kTiny = 1e-6;
  const Tensor rows = box_rows(call, "self");
  TORCH_CHECK(rows.sym_size(0) <= 20480, call.op(), ": self may have 20480 boxes, but got ",
              rows.sym_size(0));
  const auto anchors = Boxes::from_corners(rows);
  const auto truth =
      Boxes::from_corners(call.shaped("gt_bboxes", kCoordinates, {rows.sym_sizes()}));
  const Tensor stride = call.shaped("stride", {at::kInt}, {{rows.sym_size(0)}}).unsqueeze(1);
  const Tensor shift = truth.centre().sub(anchors.centre()).div(stride).add(0.5);
  const Tensor growth = truth.size().div(anchors.size()).clamp_min(kTiny).log();
  return {at::cat({shift.clamp(kTiny, 1 - kTiny), growth}, 1).to(rows.dtype())};
}

/// Flags the anchors of each cell that holds the centre of a box.
Results anchor_flags(const Call& call) {
  const Tensor centres = Boxes::from_corners(box_rows(call, "self")).centre();
  const Integers grid = call.integers("featmap_size", 1, kMostSide);
  const Integers stride = call.integers("stride", 1);
  call.require(grid.size() == 2 && stride.size() == 2, "featmap_size and stride must ",
               "have 2 values, but got ", grid.size(), " and ", stride.size());
  const Tensor flags =
      call.zeros({grid[0] * grid[1], call.integer("num_base_anchors", 1, kMostSide)}, at::kByte);
  if (call.has_values()) {
    const auto cell = [&](int axis) {
      const Tensor along = centres.select(1, axis).div(stride[axis]).floor().to(at::kLong);
      call.check_range("the cell of each centre", integers_of(along), 0, grid[1 - axis] - 1);
      return along;
    };
    flags.index_fill_(0, cell(0).add(cell(1), grid[1]), 1);
  }
  return {flags.flatten()};
}

const Operators kCodes{
    {.schema = "npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, float means0, "
               "float means1, float means2, float means3, float stds0, float stds1, float stds2, "
               "float stds3) -> Tensor",
     .run = encode_boxes},
    {.schema = "npu_bounding_box_decode(Tensor rois, Tensor deltas, float means0, float means1, "
               "float means2, float means3, float stds0, float stds1, float stds2, float stds3, "
               "int[1] max_shape, float wh_ratio_clip) -> Tensor",
     .run = decode_boxes},
    // performance_mode only allows the chip to be less accurate.
    {.schema = "npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, "
               "bool performance_mode=False) -> Tensor",
     .run = encode_yolo_boxes},
    {.schema = "npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, "
               "int num_base_anchors) -> Tensor",
     .run = anchor_flags},
};

// Non-maximum suppression.

/// Of two boxes that are given by opposite corners.
double upright_iou(const float* a, const float* b) {
  std::array<double, 3> areas{1, 1, 1};
  for (int axis = 0; axis < 2; ++axis) {
    const auto [a_low, a_high] = std::minmax(a[axis], a[axis + 2]);
    const auto [b_low, b_high] = std::minmax(b[axis], b[axis + 2]);
    areas[0] *= a_high - a_low;
    areas[1] *= b_high - b_low;
    areas[2] *= std::max(std::min(a_high, b_high) - std::max(a_low, b_low), 0.F);
  }
  return areas[2] > 0 ? areas[2] / (areas[0] + areas[1] - areas[2]) : 0;
}

/// The positions of the scores over `threshold`, best first.
Integers ranked(std::span<const float> scores, double threshold) {
  Integers order;
  for (std::int64_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] > static_cast<float>(threshold)) order.push_back(i);
  }
  std::ranges::stable_sort(order, [&](auto i, auto j) { return scores[i] > scores[j]; });
  return order;
}

/// Up to `most` candidates, leaving out each whose IoU with one already kept is over `threshold`.
Integers survivors(const Integers& candidates, std::int64_t most, double threshold,
                   c10::function_ref<double(std::int64_t, std::int64_t)> iou_of) {
  Integers kept;
  for (const std::int64_t i : candidates) {
    if (std::ssize(kept) == most) break;
    if (std::ranges::none_of(kept, [&](auto j) { return iou_of(i, j) > threshold; })) {
      kept.push_back(i);
    }
  }
  return kept;
}

Results nms(const Call& call) {
  const Tensor boxes = box_rows(call, "self");
  const Tensor scores = call.shaped("scores", kCoordinates, {{boxes.sym_size(0)}});
  const Tensor most_iou = call.tensor("iou_threshold", kCoordinates, 0);
  const Tensor least_score = call.tensor("scores_threshold", kCoordinates, 0);
  const double most = call.real("max_output_size");
  call.require(most >= 0 && most <= kMostCount, "max_output_size must be from 0 to ", kMostCount,
               ", but got ", most);
  const Tensor selected = call.zeros({static_cast<std::int64_t>(most)}, at::kInt);
  const Tensor count = call.zeros({}, at::kInt);
  if (call.has_values()) {
    const std::vector<float> corners = floats_of(boxes);
    const Integers kept = survivors(ranked(floats_of(scores), floats_of(least_score)[0]),
                                    selected.numel(), floats_of(most_iou)[0], [&](auto i, auto j) {
                                      return upright_iou(&corners[4 * i], &corners[4 * j]);
                                    });
    write_integers(kept, selected);
    count.fill_(std::ssize(kept));
  }
  return {selected, count};
}

/// The boxes come best first, and stay in their order.
Results nms_with_mask(const Call& call) {
  const c10::SymInt count = call.tensor("input", kCoordinates, 2).sym_size(0);
  const Tensor rows = call.shaped("input", {}, {{count, 5}, {count, 8}}).narrow(1, 0, 5);
  const Tensor order = call.arange(count);
  const Tensor mask = call.zeros({count}, at::kByte);
  if (call.has_values()) {
    const std::vector<float> corners = floats_of(rows);
    const auto iou_of = [&](auto i, auto j) {
      return upright_iou(&corners[5 * i], &corners[5 * j]);
    };
    for (const auto i : survivors(integers_of(order), -1, call.real("iou_threshold"), iou_of)) {
      output_data<std::uint8_t>(mask)[i] = 1;
    }
  }
  return {rows.clone(at::MemoryFormat::Contiguous), order.to(at::kInt), mask};
}

Results batch_nms(const Call& call) {
  const Tensor scores = call.tensor("scores", kCoordinates, 3);
  const c10::SymInt images = scores.sym_size(0);
  const Tensor boxes = call.shaped(
      "self", kCoordinates,
      {{images, scores.sym_size(1), 1, 4}, {images, scores.sym_size(1), scores.sym_size(2), 4}});
  call.check_not_empty("self", boxes);
  const std::int64_t most_each = call.integer("max_size_per_class", 1);
  const std::int64_t most = call.integer("max_total_size", 1, kMostCount);
  // A row is four corners, a score and a class.
  const Tensor rows = call.zeros({images, most, 6}, at::kFloat);
  const Tensor counts = call.zeros({images}, at::kInt);
  for (std::int64_t image = 0; call.has_values() && image < scores.size(0); ++image) {
    std::vector<std::array<float, 6>> found;
    for (std::int64_t kind = 0; kind < scores.size(2); ++kind) {
      const auto corners = floats_of(boxes[image].select(1, kind % boxes.size(2)));
      const auto score = floats_of(scores[image].select(1, kind));
      for (const std::int64_t i : survivors(
               ranked(score, call.real("score_threshold")), most_each, call.real("iou_threshold"),
               [&](auto i, auto j) { return upright_iou(&corners[4 * i], &corners[4 * j]); })) {
        const float* box = &corners[4 * i];
        found.push_back({box[0], box[1], box[2], box[3], score[i], static_cast<float>(kind)});
      }
    }
    std::ranges::stable_sort(found, [](const auto& a, const auto& b) { return a[4] > b[4]; });
    found.resize(std::min(std::ssize(found), most));
    float* next = output_data<float>(rows) + image * most * 6;
    for (const auto& row : found) next = std::ranges::copy(row, next).out;
    counts[image].fill_(std::ssize(found));
  }
  const auto part = [&](const Tensor& view) {
    return view.to(boxes.dtype()).clone(at::MemoryFormat::Contiguous);
  };
  return {part(rows.narrow(2, 0, 4)), part(rows.select(2, 4)), part(rows.select(2, 5)), counts};
}

const Operators kSuppressions{
    // Upstream's result has max_output_size elements whatever pad_to_max_output_size says.
    {.schema = "npu_nms_v4(Tensor self, Tensor scores, Scalar max_output_size, "
               "Tensor iou_threshold, Tensor scores_threshold, bool pad_to_max_output_size=False) "
               "-> (Tensor, Tensor)",
     .run = nms},
    {.schema = "npu_nms_with_mask(Tensor input, Scalar iou_threshold) -> (Tensor, Tensor, Tensor)",
     .run = nms_with_mask},
    {.schema = "npu_batch_nms(Tensor self, Tensor scores, float score_threshold, "
               "float iou_threshold, int max_size_per_class, int max_total_size, "
               "bool change_coordinate_frame=False, bool transpose_box=False) -> "
               "(Tensor, Tensor, Tensor, Tensor)",
     .run = batch_nms,
     .lacks = "change_coordinate_frame, transpose_box"},
};

// RoI align. Bilinear sampling is separable, so a region's result is rows @ window @ columns.T.

/// The weights that average the samples of each bin along one axis.
struct Sampling {
  std::int64_t first;  ///< The first pixel with a weight.
  Tensor weights;      ///< [bins, pixels from `first`].
};

class Regions {
 public:
  Regions(const Call& call, c10::SymIntArrayRef image_shape)
      : call_(call),
        image_shape_(image_shape),
        rois_(call.tensor("rois", kCoordinates, 2)),
        bins_{call.integer("pooled_width", 1, kMostSide),
              call.integer("pooled_height", 1, kMostSide)},
        samples_(call.integer("sample_num", 0, kMostSide)),
        end_mode_(call.given("roi_end_mode") ? call.integer("roi_end_mode", 0, 3) : 1) {
    call.shaped("rois", {}, {{rois_.sym_size(0), 5}});
    call.implemented(end_mode_ != 2, "roi_end_mode 2");
  }

  c10::SymDimVector pooled_shape() const {
    return {rois_.sym_size(0), image_shape_[1], bins_[1], bins_[0]};
  }

  /// Calls `visit(region, window, rows, columns)`, where the window is a view of `images`.
  void for_each(const Tensor& images,
                c10::function_ref<void(std::int64_t, Tensor, Tensor, Tensor)> visit) const {
    if (!call_.has_values()) return;
    const std::vector<float> values = floats_of(rois_);
    for (std::int64_t i = 0; i < rois_.size(0); ++i) {
      const float* roi = &values[5 * i];
      TORCH_CHECK(roi[0] >= 0 && roi[0] < images.size(0), call_.op(), ": rois must name an image ",
                  "from 0 to ", images.size(0) - 1, ", but got ", roi[0], " in row ", i);
      const Sampling x = sampling(roi[1], roi[3], bins_[0], images.size(3));
      const Sampling y = sampling(roi[2], roi[4], bins_[1], images.size(2));
      const Tensor window = images[static_cast<std::int64_t>(roi[0])]
                                .narrow(1, y.first, y.weights.size(1))
                                .narrow(2, x.first, x.weights.size(1));
      visit(i, window, y.weights, x.weights);
    }
  }

 private:
  /// Mode 1 counts the last pixel in, and mode 3 puts the centres of pixels at halves.
  Sampling sampling(double start, double end, std::int64_t bins, std::int64_t pixels) const {
    const double scale = call_.real("spatial_scale");
    double length = (end + (end_mode_ == 1 ? 1 : 0) - start) * scale;
    if (end_mode_ != 3) length = std::max(length, 1.0);
    start = start * scale - (end_mode_ == 3 ? 0.5 : 0);
    call_.require(std::isfinite(start) && std::abs(length) <= kMostCount, "rois times ",
                  "spatial_scale must span at most ", kMostCount, ", but got ", length, " from ",
                  start);
    const double bin_length = length / static_cast<double>(bins);
    const auto samples = samples_ > 0 ? samples_ : static_cast<std::int64_t>(std::ceil(bin_length));
    const auto last = static_cast<double>(pixels - 1);
    const auto pixel = [&](double at) {
      return static_cast<std::int64_t>(std::clamp(at, 0., last));
    };
    const std::int64_t first = pixel(std::min(start, start + length));
    const std::int64_t count = pixel(std::max(start, start + length) + 1) - first + 1;

    const Tensor weights = call_.zeros({bins, count}, at::kFloat);
    for (std::int64_t i = 0; i < bins * samples; ++i) {
      const double at = start + (static_cast<double>(i) + 0.5) * bin_length / samples;
      if (at < -1 || at > last + 1) continue;
      float* row = output_data<float>(weights) + i / samples * count;
      const double beyond = std::clamp(at, 0., last) - static_cast<double>(pixel(at));
      row[pixel(at) - first] += static_cast<float>((1 - beyond) / samples);
      if (beyond > 0) row[pixel(at) + 1 - first] += static_cast<float>(beyond / samples);
    }
    return {first, weights};
  }

  const Call& call_;
  c10::SymIntArrayRef image_shape_;
  Tensor rois_;
  std::array<std::int64_t, 2> bins_;  // Along x and y.
  std::int64_t samples_;
  std::int64_t end_mode_;
};

Results roi_align(const Call& call) {
  const Tensor images = call.tensor("self", kCoordinates, 4);
  call.check_not_empty("self", images);
  const Regions regions(call, images.sym_sizes());
  const Tensor pooled = call.empty(regions.pooled_shape(), images.scalar_type());
  regions.for_each(images, [&](auto i, const auto& window, const auto& rows, const auto& columns) {
    pooled[i].copy_(rows.matmul(window.to(at::kFloat).matmul(columns.t())));
  });
  return {pooled};
}

Results roi_align_backward(const Call& call) {
  const Integers sizes = call.integers("xdiff_shape", 1, kMostSide);
  TORCH_CHECK(sizes.size() == 4, call.op(), ": xdiff_shape must have 4 values, but got ",
              c10::IntArrayRef(sizes));
  const c10::SymIntArrayRef shape = c10::fromIntArrayRefKnownNonNegative(sizes);
  const Regions regions(call, shape);
  const Tensor gradient = call.shaped("self", kCoordinates, {regions.pooled_shape()});
  const Tensor images = call.zeros(shape, at::kFloat);
  regions.for_each(images, [&](auto i, const auto& window, const auto& rows, const auto& columns) {
    window.add_(rows.t().matmul(gradient[i].to(at::kFloat)).matmul(columns));
  });
  return {images.to(gradient.dtype())};
}

const Operators kRegions{
    {.schema = "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, "
               "int pooled_width, int sample_num, int roi_end_mode) -> Tensor",
     .run = roi_align,
     .limits = "roi_end_mode 2"},
    {.schema = "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, "
               "int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> "
               "Tensor",
     .run = roi_align_backward,
     .limits = "roi_end_mode 2"},
};

}  // namespace
}  // namespace foothill::npu::detection
