// RoI align. Bilinear sampling is separable, so a region's result is rows @ window @ columns.T.

#include <cmath>

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/vision/boxes.h"

namespace foothill::npu::roi_align_ops {
namespace {

/// The weights that average the samples of each bin along one axis.
struct Sampling {
  std::int64_t first;  ///< The first pixel with a weight.
  Tensor weights;      ///< [bins, pixels from `first`].
};

class Regions {
 public:
  Regions(const Call& call, c10::SymIntArrayRef image_shape)
      : call_(call), image_shape_(image_shape) {
    call.shaped("rois", {}, {{rois_.sym_size(0), 5}});
    call.implemented(end_mode_ != 2, "roi_end_mode 2");
  }

  c10::SymDimVector pooled_shape() const {
    return {rois_.sym_size(0), image_shape_[1], height_, width_};
  }

  /// Calls `visit(region, window, rows, columns)`, where the window is a view of `images`.
  void for_each(const Tensor& images,
                c10::function_ref<void(std::int64_t, Tensor, Tensor, Tensor)> visit) const {
    if (!call_.has_values()) return;
    const std::vector<float> values = floats_of(rois_);
    for (std::int64_t i = 0; i < rois_.size(0); ++i) {
      const float* roi = &values[5 * i];
      call_.require(roi[0] >= 0 && roi[0] < images.size(0), "rois must name an image from 0 to ",
                    images.size(0) - 1, ", but got ", roi[0], " in row ", i);
      const Sampling x = sampling(roi[1], roi[3], width_, images.size(3));
      const Sampling y = sampling(roi[2], roi[4], height_, images.size(2));
      const Tensor window = images[static_cast<std::int64_t>(roi[0])]
                                .narrow(1, y.first, y.weights.size(1))
                                .narrow(2, x.first, x.weights.size(1));
      visit(i, window, y.weights, x.weights);
    }
  }

 private:
  /// Mode 1 counts the last pixel in, and mode 3 puts the centres of pixels at halves.
  Sampling sampling(double start, double end, std::int64_t bins, std::int64_t pixels) const {
    double length = (end + (end_mode_ == 1 ? 1 : 0) - start) * scale_;
    if (end_mode_ != 3) length = std::max(length, 1.0);
    start = start * scale_ - (end_mode_ == 3 ? 0.5 : 0);
    call_.require(std::isfinite(start) && std::abs(length) <= kMaxCount,
                  "rois times spatial_scale must span at most ", kMaxCount, ", but got ", length,
                  " from ", start);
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
  Tensor rois_ = call_.tensor("rois", kCoordinates, 2);
  std::int64_t width_ = call_.integer("pooled_width", 1, kMaxSide);
  std::int64_t height_ = call_.integer("pooled_height", 1, kMaxSide);
  double scale_ = call_.real("spatial_scale");
  std::int64_t samples_ = call_.integer("sample_num", 0, kMaxSide);
  std::int64_t end_mode_ = call_.given("roi_end_mode") ? call_.integer("roi_end_mode", 0, 3) : 1;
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
  const Integers sizes = call.integers("xdiff_shape", 1, kMaxSide);
  call.require(sizes.size() == 4, "xdiff_shape must have 4 values, but got ",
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

const Operators kOperators{
    {.schema = "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, "
               "int pooled_width, int sample_num, int roi_end_mode) -> Tensor",
     .run = roi_align,
     .limits = "`roi_end_mode=2`",
     .notes = "`roi_end_mode` 0 and 3 are torchvision's `aligned=False` and `aligned=True`. Mode 1 "
              "adds 1 to the far corner."},
    {.schema = "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, "
               "int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> "
               "Tensor",
     .run = roi_align_backward,
     .limits = "`roi_end_mode=2`"},
};

}  // namespace
}  // namespace foothill::npu::roi_align_ops
