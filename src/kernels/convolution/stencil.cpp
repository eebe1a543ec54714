#include <algorithm>
#include <utility>

#include "kernels/convolution/box_sums.h"
#include "kernels/convolution/direct.h"
#include "support/parallel.h"

namespace foothill::convolution {
namespace {

struct StencilPlan {
  std::int64_t channels;  ///< Of the source, staged together.
  std::int64_t groups;    ///< Of a task. If they are several, `channels` is all of a group's.
  std::vector<Steps> steps;
};

class StencilWorker {
 public:
  StencilWorker(const Pass& pass, const Operands& operands, const Window& window,
                const StencilPlan& plan)
      : pass_(pass),
        operands_(operands),
        plan_(plan),
        channel_floats_(window.channel_floats()),
        column_taps_(
            pass.source_channels() == 1 && pass.target_channels() < 4 ? window.column_taps() : 0),
        box_(window, plan.groups * plan.channels),
        sums_(pass, window, plan.groups * pass.target_channels(),
              window.positions() + kSpareFloats),
        weights_((pass.weight_start(plan.groups, 0, 0) + kSpareFloats) * kWordBytes) {}

  void run(std::int64_t box, std::int64_t first_group) {
    const std::int64_t groups = smaller(plan_.groups, pass_.shape.groups - first_group);
    box_.move_to(box);
    if (std::exchange(first_group_, first_group) != first_group) {
      const Run all{0, 0, pass_.weight_start(groups, 0, 0)};
      pass_.table.convolution.window.stage(operands_.weights, pass_.weight_start(first_group, 0, 0),
                                           1, {{&all, 1}}, weights_.data<float>());
    }
    for (std::int64_t channel = 0; channel < pass_.source_channels(); channel += plan_.channels) {
      const std::int64_t count = smaller(plan_.channels, pass_.source_channels() - channel);
      const float* staged = box_.stage(first_group, channel, groups * count);
      for (std::int64_t phase = 0; phase < std::ssize(plan_.steps); ++phase) {
        const Steps& steps = plan_.steps[phase];
        apply({.staged = staged,
               .offsets = steps.offsets.data(),
               .indices = steps.indices.data(),
               .steps = count * steps.taps,
               .weights = weights_.data<float>() + pass_.weight_start(0, channel, 0),
               .weight_stride = pass_.weight_start(0, 0, 1),
               .sums = sums_.at(0, phase),
               .sums_stride = sums_.stride(),
               .rows = pass_.target_channels(),
               .columns = box_.positions()},
              steps.row_taps, groups, channel > 0);
      }
    }
    sums_.emit(operands_, box_.target_by_position(), first_group, 0,
               groups * pass_.target_channels());
  }

 private:
  /// Applies the first group's stencil, and those of the next.
  void apply(Stencil stencil, std::int64_t row_taps, std::int64_t groups, bool accumulate) const {
    const std::int64_t weights = pass_.weight_start(1, 0, 0);
    for (std::int64_t group = 0; group < groups; ++group) {
      if (column_taps_ == 3 || column_taps_ == 5 || column_taps_ == 7) {
        slide(stencil, row_taps);
      } else {
        pass_.table.convolution.stencil.apply(stencil, accumulate);
      }
      stencil.staged += plan_.channels * channel_floats_;
      stencil.weights += weights;
      stencil.sums += stencil.rows * stencil.sums_stride;
    }
  }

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
  const StencilPlan& plan_;
  std::int64_t channel_floats_;
  std::int64_t column_taps_;
  Box box_;
  BoxSums sums_;
  Scratch weights_;
  std::int64_t first_group_ = -1;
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
  StencilPlan plan{};
  plan.channels = std::clamp<std::int64_t>(kMaxSteps / larger(window.taps(), 1), 1, all);
  plan.steps = window.steps(plan.channels);
  // Small planes go together, to share the cost of a task.
  constexpr std::int64_t kTaskFloats = 2048;
  const std::int64_t floats = larger(all * window.channel_floats(),
                                     window.phases() * window.positions() * pass.target_channels());
  plan.groups = plan.channels < all
                    ? 1
                    : std::clamp<std::int64_t>(kTaskFloats / floats, 1, smaller(groups, 32));
  const std::int64_t bundles = ceil_div(groups, plan.groups);
  const std::int64_t cycles =
      50 +
      window.positions() * all * (window.phases() * window.taps() * pass.target_channels() + 8) / 8;
  const int threads =
      useful_threads(pass.context, static_cast<double>(window.boxes() * groups * cycles));
  run_workers(pass.context, threads, window.boxes() * bundles, [&](const auto& next) {
    StencilWorker worker(pass, operands, window, plan);
    while (const auto task = next()) worker.run(*task / bundles, *task % bundles * plan.groups);
  });
}

}  // namespace foothill::convolution
