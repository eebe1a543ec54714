// The overlap of rotated boxes.

#include <cmath>
#include <numbers>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/vision/boxes.h"

namespace foothill::npu::rotated_iou_ops {
namespace {

struct Point {
  double x;
  double y;
};

/// A rectangle that is rotated about its centre.
struct Rectangle {
  Point centre;
  double width;
  double height;
  double degrees;

  /// From x, y, width, height and angle.
  static Rectangle of(const float* row) { return {{row[0], row[1]}, row[2], row[3], row[4]}; }
  double area() const { return width * height; }
};

Point rotated(Point point, double degrees) {
  const double angle = degrees * std::numbers::pi / 180;
  return {point.x * std::cos(angle) - point.y * std::sin(angle),
          point.x * std::sin(angle) + point.y * std::cos(angle)};
}

/// Cuts `a` by each side of `b` in turn, in the frame where `b` is upright about the origin.
double intersection_area(const Rectangle& a, const Rectangle& b) {
  const Point apart{a.centre.x - b.centre.x, a.centre.y - b.centre.y};
  const double reach = (std::hypot(a.width, a.height) + std::hypot(b.width, b.height)) / 2;
  const bool may_meet = a.area() > 0 && b.area() > 0 && std::hypot(apart.x, apart.y) < reach;
  if (!may_meet) return 0;
  const Point centre = rotated(apart, -b.degrees);
  std::vector<Point> polygon;
  for (const Point sign : {Point{-1, -1}, Point{1, -1}, Point{1, 1}, Point{-1, 1}}) {
    const Point arm = rotated({sign.x * a.width / 2, sign.y * a.height / 2}, a.degrees - b.degrees);
    polygon.push_back({centre.x + arm.x, centre.y + arm.y});
  }
  for (int side = 0; side < 4; ++side) {
    const double edge = std::abs(side % 2 == 0 ? b.width : b.height) / 2;
    std::vector<Point> inside;
    // Kept points are rotated by a quarter, which brings the next side to the right.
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
  const double shared = intersection_area(a, b);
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

constexpr const char* kNotes = "Boxes are `[batch, n, 5]`, with angles in degrees.";

const Operators kOperators{
    {.schema = "npu_rotated_iou(Tensor self, Tensor query_boxes, bool trans=False, int mode=0, "
               "bool is_cross=True, float v_threshold=0.0, float e_threshold=0.0) -> Tensor",
     .run = rotated_pairs<rotated_iou>,
     .lacks = "trans, mode, is_cross, v_threshold, e_threshold",
     .notes = kNotes},
    {.schema = "npu_rotated_overlaps(Tensor self, Tensor query_boxes, bool trans=False) -> Tensor",
     .run = rotated_pairs<intersection_area>,
     .lacks = "trans",
     .notes = kNotes},
};

}  // namespace
}  // namespace foothill::npu::rotated_iou_ops
