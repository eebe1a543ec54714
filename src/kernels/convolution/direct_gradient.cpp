// The gradient of the weights: a product whose rows are the target's channels, whose columns are
// each tap of each of the source's channels, and whose depth is the places of one box after
// another.

#include <algorithm>

#include "kernels/convolution/direct.h"
#include "kernels/convolution/partial_sums.h"
#include "kernels/convolution/window.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill::convolution {
namespace {

/// Some rows and columns of the gradient, summed over one part of the boxes.
struct Share {
  std::int64_t group;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_channel;
  std::int64_t channels;
  std::int64_t first_box;
  std::int64_t end_box;
};

/// The largest Share, and what it reads.
struct SharePlan {
  const Pass& pass;
  const Elements& target;
  const Window& window;
  std::int64_t rows;
  std::int64_t channels;
  Steps steps;
};

/// The gradient of the target in a box, as rows of float32.
class TargetRows {
 public:
  TargetRows(const SharePlan& plan, std::int64_t columns)
      : plan_(plan),
        stride_(round_up(columns, kColumnPadding) + kLineWords),
        memory_((plan.rows * stride_ + kSpareFloats) * kWordBytes) {}

  void move_to(std::span<const Run> to_target) {
    runs_.clear();
    for (const Run& run : to_target) runs_.push_back({run.to, run.from, run.count});
  }

  void clear() const { std::fill_n(memory_.data<float>(), plan_.rows * stride_, 0.0F); }

  float* stage(const Share& share) const {
    const Pass& pass = plan_.pass;
    pass.table.convolution.window.stage(
        plan_.target, pass.target_start(share.group, share.first_row), 1,
        {runs_, share.rows, pass.target_pixels(), stride_}, memory_.data<float>());
    return memory_.data<float>();
  }

  std::int64_t stride() const { return stride_; }

 private:
  const SharePlan& plan_;
  std::int64_t stride_;
  Scratch memory_;
  std::vector<Run> runs_;
};

class ProductFitter {
 public:
  explicit ProductFitter(const SharePlan& plan)
      : plan_(plan),
        kernel_(plan.pass.kernel()),
        box_(plan.window, plan.channels),
        target_(plan, plan.window.places()),
        left_(left_bytes(kernel_, plan.rows, plan.window.places())),
        plain_(kColumnPadding * target_.stride() * kWordBytes),
        right_(right_bytes(kernel_, plan.window.places(), kColumns)) {}

  void add(const Share& share, std::int64_t box, float* sums, std::int64_t stride) {
    if (box_.move_to(box)) {
      target_.move_to(box_.target_by_place());
      box_.find_vectors(INT64_MAX, vectors_);
    }
    Block block;
    block.depth = box_.places();
    block.accumulate = box > share.first_box;
    block.left = {left_.data(), left_stride(kernel_, block.depth)};
    block.right = {right_.data(), right_stride(kernel_, block.depth)};
    kernel_.pack_left(padded(target_.stage(share), share.rows), block.left, nullptr);
    const float* staged = box_.stage(share.group, share.first_channel, share.channels);
    const std::int64_t columns = share.channels * plan_.steps.taps;
    for (std::int64_t first = 0; first < columns; first += kColumns) {
      const std::int64_t count = smaller(kColumns, columns - first);
      pack_pixels(staged, std::span(plan_.steps.offsets).subspan(first, count), block.right);
      block.sums = float_sums(sums + first, stride, share.rows, count);
      kernel_.multiply(block);
    }
  }

 private:
  /// Of a block.
  static constexpr std::int64_t kColumns = 128;

  /// Rows of the box's places, filled up to whole lines, which are packed much faster.
  Matrix padded(float* data, std::int64_t rows) const {
    const std::int64_t places = box_.places();
    const std::int64_t depth = round_up(places, kernel_.line_depth);
    for (std::int64_t row = 0; row < rows && depth > places; ++row) {
      std::fill_n(data + row * target_.stride() + places, depth - places, 0.0F);
    }
    return {data, DType::kFloat32, rows, depth, target_.stride()};
  }

  void pack_pixels(const float* staged, std::span<const std::int64_t> offsets, Panels out) const {
    auto* plain = plain_.data<float>();
    const std::int64_t stride = target_.stride();
    for (std::int64_t first = 0; first < std::ssize(offsets); first += kColumnPadding) {
      const std::int64_t count = smaller(kColumnPadding, std::ssize(offsets) - first);
      plan_.pass.table.convolution.window.gather(staged, offsets.subspan(first, count), vectors_,
                                                 plain, stride);
      std::fill(plain + count * stride, plain + kColumnPadding * stride, 0.0F);
      kernel_.pack_right(padded(plain, kColumnPadding).transposed(),
                         {out.data + first / kPanelColumns * out.stride, out.stride});
    }
  }

  const SharePlan& plan_;
  const Microkernel& kernel_;
  Box box_;
  TargetRows target_;
  Scratch left_;
  Scratch plain_;
  Scratch right_;
  std::vector<Run> vectors_;
};

/// For depthwise convolutions, and others with few target channels in a group.
class StencilFitter {
 public:
  explicit StencilFitter(const SharePlan& plan)
      : plan_(plan), box_(plan.window, plan.channels), target_(plan, plan.window.positions()) {}

  void add(const Share& share, std::int64_t box, float* sums, std::int64_t stride) {
    if (box_.move_to(box)) {
      target_.move_to(box_.target_by_position());
      target_.clear();
      used_.assign(box_.positions() + kSpareFloats, 0);
      for (const Run& row : box_.rows())
        std::fill_n(used_.begin() + row.from, row.count, UINT32_MAX);
    }
    const Steps& steps = plan_.steps;
    const std::int64_t columns = share.channels * steps.taps;
    for (std::int64_t row = 0; row < share.rows && box == share.first_box; ++row) {
      std::fill_n(sums + row * stride, columns, 0.0F);
    }
    plan_.pass.table.convolution.stencil.fit(
        {box_.stage(share.group, share.first_channel, share.channels), steps.offsets.data(),
         steps.indices.data(), columns, sums, stride, target_.stage(share), target_.stride(),
         share.rows, box_.positions()},
        used_.data());
  }

 private:
  const SharePlan& plan_;
  Box box_;
  TargetRows target_;
  std::vector<std::uint32_t> used_;
};

/// A task fits `groups` groups, so that they share the work of moving to each box.
template <class Fitter>
void fit_shares(const SharePlan& plan, std::int64_t groups, const PartialSums& gradient,
                int threads) {
  const Pass& pass = plan.pass;
  const std::int64_t taps = plan.steps.taps;
  const std::int64_t stride = round_up(plan.channels * taps, kColumnPadding) + kLineWords;
  const std::int64_t slabs = ceil_div(pass.target_channels(), plan.rows);
  const std::int64_t chunks = ceil_div(pass.source_channels(), plan.channels);
  const std::int64_t tasks = ceil_div(pass.shape.groups, groups) * slabs * chunks;
  run_workers(pass.context, threads, gradient.parts() * tasks, [&](const auto& next) {
    Fitter fitter(plan);
    const Scratch memory(groups * plan.rows * stride * kWordBytes);
    const auto sums = [&](std::int64_t group, std::int64_t row) {
      return memory.data<float>() + (group % groups * plan.rows + row) * stride;
    };
    while (const auto task = next()) {
      const std::int64_t part = *task / tasks;
      const std::int64_t first_group = *task % tasks / (slabs * chunks) * groups;
      const std::int64_t end_group = smaller(first_group + groups, pass.shape.groups);
      Share share{};
      share.first_row = *task / chunks % slabs * plan.rows;
      share.rows = smaller(plan.rows, pass.target_channels() - share.first_row);
      share.first_channel = *task % chunks * plan.channels;
      share.channels = smaller(plan.channels, pass.source_channels() - share.first_channel);
      share.first_box = plan.window.boxes() * part / gradient.parts();
      share.end_box = plan.window.boxes() * (part + 1) / gradient.parts();
      for (std::int64_t box = share.first_box; box < share.end_box; ++box) {
        for (share.group = first_group; share.group < end_group; ++share.group) {
          fitter.add(share, box, sums(share.group, 0), stride);
        }
      }
      for (std::int64_t group = first_group; group < end_group; ++group) {
        for (std::int64_t row = 0; row < share.rows; ++row) {
          gradient.write(part, pass.weight_start(group, share.first_channel, share.first_row + row),
                         sums(group, row), share.channels * taps);
        }
      }
    }
  });
}

}  // namespace

void fit_directly(const Pass& pass, const Elements& target, void* weights) {
  constexpr std::int64_t kMaxSums = 1 << 17;
  constexpr std::int64_t kPackingRows = 24;
  const Microkernel& kernel = pass.kernel();
  const std::int64_t all_rows = pass.target_channels();
  const bool is_narrow = all_rows <= kMaxStencilRows;
  const Window window(pass,
                      is_narrow ? 2048 / ceil_div(all_rows, 4) : smaller(kernel.max_depth, 256));
  const std::int64_t taps = pass.shape.taps();
  const std::int64_t all = pass.source_channels();
  const std::int64_t most = larger((is_narrow ? 36 : 288) / taps, 1);
  const std::int64_t step = most >= 2 * kPanelColumns ? kPanelColumns : 1;
  const std::int64_t channels = smaller(piece_size(all, ceil_div(all, most), step), all);
  const std::int64_t tasks = pass.shape.groups * ceil_div(all, channels);
  const PartialSums gradient(pass, weights, tasks, window.boxes());

  const int threads = useful_threads(pass.context, pass.cycles());
  const std::int64_t rows =
      is_narrow ? all_rows
                : balanced_piece(all_rows, smaller(kMaxSums / (channels * taps), 512), kernel.rows,
                                 kPackingRows, tasks * gradient.parts(), threads);
  const SharePlan plan{pass, target, window, rows, channels, window.steps(channels).front()};
  const std::int64_t groups = std::clamp<std::int64_t>(
      smaller(pass.shape.groups / (4 * threads), kMaxSums / (rows * channels * taps)), 1, 32);
  (is_narrow ? fit_shares<StencilFitter> : fit_shares<ProductFitter>)(plan, groups, gradient,
                                                                      threads);
  gradient.finish();
}

}  // namespace foothill::convolution
