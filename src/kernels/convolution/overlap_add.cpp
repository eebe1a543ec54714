#include "kernels/convolution/overlap_add.h"

#include <algorithm>
#include <vector>

#include "foothill/matmul.h"
#include "kernels/convolution/direct.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill::convolution {
namespace {

constexpr std::int64_t kMaxFloats = 1 << 19;

/// A task adds windows on a *canvas*: a band of the padded target, along its first long axis.
struct Canvas {
  explicit Canvas(const Convolution& shape) {
    constexpr std::int64_t kEnoughPixels = 256;
    while (axis < 2 && shape.axes[axis].output * shape.axes[axis].input == 1) ++axis;
    for (int i = 0; i < 3; ++i) {
      const ConvolutionAxis& along = shape.axes[i];
      const std::int64_t reach = (along.taps - 1) * along.dilation + 1;
      std::int64_t places = along.output;
      if (i == axis) {
        halo = (reach - 1) / along.stride;
        slice = shape.output_pixels() / along.output;
        band = smaller(along.output, larger(8 * halo, ceil_div(kEnoughPixels, slice)));
        places = smaller(places, band + halo);
      }
      const std::int64_t last = along.padding + along.input - (along.output - 1) * along.stride;
      sizes[i] = (places - 1) * along.stride +
                 std::max({reach, last, places < along.output ? along.stride : 0});
    }
  }

  bool fits() const { return std::ranges::max(sizes) <= kMaxFloats && floats() <= kMaxFloats; }
  std::int64_t floats() const { return sizes[0] * sizes[1] * sizes[2]; }
  std::int64_t at(std::int64_t z, std::int64_t y, std::int64_t x) const {
    return (z * sizes[1] + y) * sizes[2] + x;
  }

  int axis = 0;
  std::int64_t band = 0;   ///< Of the source, along that axis.
  std::int64_t halo = 0;   ///< So many before it also reach into its part of the target.
  std::int64_t slice = 0;  ///< The source's pixels at one index of the axis.
  std::array<std::int64_t, 3> sizes{};
};

class CanvasWorker {
 public:
  CanvasWorker(const Pass& pass, const Operands& operands, const Canvas& canvas,
               std::int64_t channels)
      : pass_(pass),
        operands_(operands),
        canvas_(canvas),
        channels_(channels),
        pixels_(std::clamp<std::int64_t>(kMaxFloats / 4 / (channels * pass.shape.taps()), 1, 288)),
        windows_((pixels_ * channels * pass.shape.taps() + kSpareFloats) * kWordBytes),
        sums_((channels * canvas.floats() + kSpareFloats) * kWordBytes) {
    const auto& [z, y, x] = pass.shape.axes;
    const std::int64_t count = x.dilation == 1 ? x.taps : 1;
    for (std::int64_t tap = 0; tap < pass.shape.taps(); tap += count) {
      const std::int64_t row = tap / x.taps;
      taps_.push_back({tap,
                       canvas.at(row / y.taps * z.dilation, row % y.taps * y.dilation,
                                 tap % x.taps * x.dilation),
                       count});
    }
  }

  /// `plane` counts through the images and their groups.
  void run(std::int64_t plane, std::int64_t first_channel, std::int64_t band) {
    const std::int64_t group = plane % pass_.shape.groups;
    const std::int64_t channels = smaller(channels_, pass_.target_channels() - first_channel);
    const std::int64_t first = larger(band * canvas_.band - canvas_.halo, 0) * canvas_.slice;
    const std::int64_t end =
        smaller((band + 1) * canvas_.band * canvas_.slice, pass_.source_pixels());
    const DType dtype = pass_.shape.dtype;
    const std::int64_t columns = channels * pass_.shape.taps();
    const Matrix weights{operands_.weights.at(pass_.weight_start(group, 0, first_channel)), dtype,
                         pass_.source_channels(), columns, pass_.weight_start(0, 1, 0)};
    std::fill_n(sums_.data<float>(), channels * canvas_.floats() + kSpareFloats, 0.0F);
    const std::int64_t step = piece_size(end - first, ceil_div(end - first, pixels_), 1);
    for (std::int64_t pixel = first; pixel < end; pixel += step) {
      const std::int64_t count = smaller(step, end - pixel);
      matmul({pass_.source.at(pass_.source_start(plane, 0) + pixel), dtype, count, weights.rows, 1,
              pass_.source_pixels()},
             weights, {windows_.data(), DType::kFloat32, count, columns}, {}, {pass_.context.isa});
      add_windows(pixel - first, count, channels);
    }
    find_rows(band, first / canvas_.slice);
    pass_.table.convolution.window.emit(
        sums_.data<float>(), 1, 0, {rows_, channels, canvas_.floats(), pass_.target_pixels()},
        operands_.bias + group * pass_.target_channels() + first_channel, dtype,
        static_cast<std::byte*>(operands_.target) +
            bytes(dtype, pass_.target_start(plane, first_channel)));
  }

 private:
  /// `pixel` counts from the canvas's first.
  void add_windows(std::int64_t pixel, std::int64_t count, std::int64_t channels) const {
    const auto& [z, y, x] = pass_.shape.axes;
    const ChannelRuns window{taps_, channels, pass_.shape.taps(), canvas_.floats()};
    for (std::int64_t i = 0; i < count; ++i, ++pixel) {
      const std::int64_t row = pixel / x.output;
      const std::int64_t corner = canvas_.at(row / y.output * z.stride, row % y.output * y.stride,
                                             pixel % x.output * x.stride);
      pass_.table.convolution.window.add(windows_.data<float>() + i * channels * window.from_stride,
                                         window, sums_.data<float>() + corner);
    }
  }

  /// Finds the band's own part of the target, on a canvas that starts at source index `first`.
  void find_rows(std::int64_t band, std::int64_t first) {
    const auto& axes = pass_.shape.axes;
    std::array<Run, 3> parts;
    for (int i = 0; i < 3; ++i) parts[i] = {axes[i].padding, 0, axes[i].input};
    const ConvolutionAxis& along = axes[canvas_.axis];
    const auto edge = [&](std::int64_t index) {
      const std::int64_t place = index * canvas_.band;
      return place >= along.output
                 ? along.input
                 : std::clamp<std::int64_t>(place * along.stride - along.padding, 0, along.input);
    };
    parts[canvas_.axis] = {edge(band) + along.padding - first * along.stride, edge(band),
                           edge(band + 1) - edge(band)};
    const auto& [z, y, x] = parts;
    rows_.clear();
    for (std::int64_t i = 0; i < z.count; ++i) {
      for (std::int64_t j = 0; j < y.count; ++j) {
        rows_.push_back({canvas_.at(z.from + i, y.from + j, x.from),
                         ((z.to + i) * axes[1].input + y.to + j) * axes[2].input + x.to, x.count});
      }
    }
  }

  const Pass& pass_;
  const Operands& operands_;
  const Canvas& canvas_;
  std::int64_t channels_;  ///< Of the target, in a task.
  std::int64_t pixels_;    ///< Of the source, in one product.
  Scratch windows_;
  Scratch sums_;
  std::vector<Run> taps_;  ///< From a window to the canvas.
  std::vector<Run> rows_;  ///< From the canvas to the target.
};

}  // namespace

bool prefers_overlap_add(const Pass& pass) {
  if (!pass.transposed || !Canvas(pass.shape).fits()) return false;
  // The cycles of each, for one weight and one image.
  const auto real = [](std::int64_t value) { return static_cast<double>(value); };
  const double product = 1 / pass.kernel().speed;
  const double lanes = real(pass.table.convolution.window.lanes);
  double places = 1;
  for (const ConvolutionAxis& axis : pass.shape.axes)
    places *= real(axis.input) / real(axis.stride);
  const double reading = 1.4 / (lanes * real(pass.target_channels()));
  // A stencil reads its pixels while it multiplies, and a product gathers them first.
  const bool is_stencil = pass.target_channels() <= kMaxStencilRows;
  const double direct =
      places * (is_stencil ? 1.35 * std::max(product, reading) : product + reading);

  const ConvolutionAxis& last = pass.shape.axes[2];
  const double runs = last.dilation == 1 ? 1 / real(last.taps) : 1;
  const double adding = (2 / lanes + 4 * runs) / real(pass.source_channels());
  const double weights = real(pass.weight_start(1, 0, 0));
  const double pixels = real(pass.source_pixels());
  const double calls = (3000 + pixels * (30 + real(pass.source_channels()) / 2)) / weights;
  return pixels * (1.1 * product + adding) + 2 / lanes + calls < direct;
}

void overlap_add(const Pass& pass, const Operands& operands) {
  constexpr std::int64_t kMaxColumns = 512;
  const Canvas canvas(pass.shape);
  const std::int64_t all = pass.target_channels();
  const std::int64_t most =
      larger(smaller(kMaxColumns / pass.shape.taps(), kMaxFloats / canvas.floats()), 1);
  const std::int64_t chunks = ceil_div(all, most);
  const std::int64_t channels = ceil_div(all, chunks);
  const std::int64_t bands = ceil_div(pass.source_size(canvas.axis), canvas.band);
  const std::int64_t tasks = pass.shape.batch * pass.shape.groups * chunks * bands;
  run_workers(
      pass.context, useful_threads(pass.context, pass.cycles()), tasks, [&](const auto& next) {
        CanvasWorker worker(pass, operands, canvas, channels);
        while (const auto task = next()) {
          worker.run(*task / bands / chunks, *task / bands % chunks * channels, *task % bands);
        }
      });
}

}  // namespace foothill::convolution
