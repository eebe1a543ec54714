#include <algorithm>
#include <utility>

#include "kernels/convolution/box_sums.h"
#include "kernels/convolution/direct.h"
#include "support/parallel.h"

namespace foothill::convolution {
namespace {

class StencilWorker {
 public:
  StencilWorker(const Pass& pass, const Operands& operands, const Window& window,
                std::int64_t channels, const std::vector<Steps>& steps)
      : pass_(pass),
        operands_(operands),
        channels_(channels),
        steps_(steps),
        column_taps_(
            pass.source_channels() == 1 && pass.target_channels() < 4 ? window.column_taps() : 0),
        box_(window, channels),
        sums_(pass, window, pass.target_channels(), window.positions() + kSpareFloats),
        weights_((pass.weight_start(1, 0, 0) + kSpareFloats) * kWordBytes) {}

  void run(std::int64_t box, std::int64_t group) {
    box_.move_to(box);
    if (std::exchange(group_, group) != group) {
      const Run all{0, 0, pass_.weight_start(1, 0, 0)};
      pass_.table.convolution.window.stage(operands_.weights, group * all.count, 1, {{&all, 1}},
                                           weights_.data<float>());
    }
    for (std::int64_t channel = 0; channel < pass_.source_channels(); channel += channels_) {
      const std::int64_t count = smaller(channels_, pass_.source_channels() - channel);
      const float* staged = box_.stage(group, channel, count);
      for (std::int64_t phase = 0; phase < std::ssize(steps_); ++phase) {
        const Steps& own = steps_[phase];
        const Stencil stencil{.staged = staged,
                              .offsets = own.offsets.data(),
                              .indices = own.indices.data(),
                              .steps = count * own.taps,
                              .weights = weights_.data<float>() + pass_.weight_start(0, channel, 0),
                              .weight_stride = pass_.weight_start(0, 0, 1),
                              .sums = sums_.at(0, phase),
                              .sums_stride = sums_.stride(),
                              .rows = pass_.target_channels(),
                              .columns = box_.positions()};
        if (column_taps_ == 3 || column_taps_ == 5 || column_taps_ == 7) {
          slide(stencil, own.row_taps);
        } else {
          pass_.table.convolution.stencil.apply(stencil, channel > 0);
        }
      }
    }
    sums_.emit(operands_, box_.target_by_position(), group, 0, pass_.target_channels());
  }

 private:
  void slide(const Stencil& all, std::int64_t row_taps) const {
    const Extents& size = box_.size();
    Stencil one = all;
    one.columns = size[3];
    for (std::int64_t row = 0; row < all.rows; ++row, one.weights += all.weight_stride) {
      for (std::int64_t image = 0; image < size[0]; ++image) {
        for (std::int64_t z = 0; z < size[1]; ++z) {
          const std::int64_t start = box_.position({image, z, 0, 0});
          one.staged = all.staged + start;
          one.sums = all.sums + row * all.sums_stride + start;
          pass_.table.convolution.stencil.slide(
              one, {size[2], box_.position({0, 0, 1, 0}), column_taps_, row_taps});
        }
      }
    }
  }

  const Pass& pass_;
  const Operands& operands_;
  std::int64_t channels_;  ///< Of the source, staged together.
  const std::vector<Steps>& steps_;
  std::int64_t column_taps_;
  Box box_;
  BoxSums sums_;
  Scratch weights_;
  std::int64_t group_ = -1;
};

}  // namespace

void apply_stencils(const Pass& pass, const Operands& operands,
                    std::array<std::int64_t, 2> phases) {
  constexpr std::int64_t kMaxSteps = 36;
  const std::int64_t groups = pass.shape.groups;
  const std::int64_t all = pass.source_channels();
  const std::int64_t most = 2048 / ceil_div(pass.target_channels(), 4);
  // With one source channel, the box decides whether the stencil slides, and so the order of a sum.
  const std::int64_t share =
      ceil_div(pass.shape.batch * pass.shape.output_pixels() * groups, pass.context.threads);
  const Window window(
      pass, all == 1 ? most : std::clamp<std::int64_t>(share, 128, smaller(most, 1024)), phases);
  const std::int64_t channels =
      std::clamp<std::int64_t>(kMaxSteps / larger(window.taps(), 1), 1, all);
  const std::vector<Steps> steps = window.steps(channels);
  const std::int64_t tasks = window.boxes() * groups;
  const std::int64_t cycles =
      window.positions() * all * (window.phases() * window.taps() * pass.target_channels() + 8) / 8;
  // Neighbouring groups are neighbours in memory, and are too small to hand out one by one.
  const std::int64_t batch = ceil_div(20000, cycles + 200);
  const int threads = useful_threads(pass.context, static_cast<double>(tasks * cycles));
  run_workers(pass.context, threads, ceil_div(tasks, batch), [&](const auto& next) {
    StencilWorker worker(pass, operands, window, channels, steps);
    while (const auto first = next()) {
      for (std::int64_t task = *first * batch; task < smaller((*first + 1) * batch, tasks);
           ++task) {
        worker.run(task / groups, task % groups);
      }
    }
  });
}

}  // namespace foothill::convolution
