#include "kernels/convolution/window.h"

#include <algorithm>
#include <map>
#include <utility>

#include "support/integers.h"

namespace foothill::convolution {
namespace {

std::int64_t modulo(std::int64_t value, std::int64_t step) { return (value % step + step) % step; }

/// Joins a run to the last one, if both go on from it and are `dense`.
void append(std::vector<Run>& runs, const Run& run, bool dense) {
  if (dense && !runs.empty()) {
    Run& last = runs.back();
    if (last.from + last.count == run.from && last.to + last.count == run.to) {
      last.count += run.count;
      return;
    }
  }
  runs.push_back(run);
}

}  // namespace

std::int64_t Window::phases(const Pass& pass, int axis) {
  return pass.transposed ? smaller(pass.shape.axes[axis].stride, pass.target_size(axis)) : 1;
}

Window::Axis Window::describe(const Pass& pass, int axis, std::int64_t phase) {
  const ConvolutionAxis& given = pass.shape.axes[axis];
  const std::int64_t spacing = phases(pass, axis);
  Axis made{.source = pass.source_size(axis),
            .step = pass.transposed ? 1 : given.stride,
            .target = pass.target_size(axis),
            .first = phase,
            .spacing = spacing,
            .places = ceil_div(pass.target_size(axis) - phase, spacing),
            .taps = {}};
  made.taps.reserve(given.taps);
  for (std::int64_t index = 0; index < given.taps; ++index) {
    const std::int64_t reach = index * given.dilation - given.padding;
    const std::int64_t own = pass.transposed ? modulo(reach, given.stride) : 0;
    if (axis == 2 ? own >= spacing : own != phase) continue;
    made.taps.push_back({index, own, pass.transposed ? (own - reach) / given.stride : reach});
  }
  return made;
}

Window::Window(const Pass& pass, std::int64_t max_places, std::array<std::int64_t, 2> phases)
    : pass_(pass),
      axes_{
          Axis{.source = pass.shape.batch, .target = pass.shape.batch, .places = pass.shape.batch},
          describe(pass, 0, phases[0]), describe(pass, 1, phases[1]), describe(pass, 2, 0)} {
  // A place has a pixel in each strip and a sum in each phase, and those may be many.
  constexpr std::int64_t kMaxBoxFloats = 1 << 17;
  std::int64_t floats = this->phases();
  for (const Axis& axis : axes_) floats *= smaller(axis.step, larger(std::ssize(axis.taps), 1));
  choose_box(std::clamp<std::int64_t>(kMaxBoxFloats / floats, 1, max_places));

  Run strides{.from = 1, .to = 1};
  std::int64_t pitch = 1;
  for (int i = 3; i >= 0; --i) {
    Axis& axis = axes_[i];
    choose_strips(axis);
    axis.source_stride = i == 0 ? pass.source_start(pass.shape.groups, 0) : strides.from;
    axis.target_stride = i == 0 ? pass.target_start(pass.shape.groups, 0) : strides.to;
    strides = {strides.from * axis.source, strides.to * axis.target};
    axis.pitch = pitch;
    pitch *= axis.length;
  }
  for (int i = 3; i >= 0; --i) {
    axes_[i].strip_pitch = pitch;
    pitch *= std::ssize(axes_[i].strips);
  }
}

/// A box takes the last axes whole, and as much of the next as wastes least of its panels.
void Window::choose_box(std::int64_t max_places) {
  constexpr std::int64_t kOverhead = 12;
  std::int64_t inner = 1;
  for (int i = 3; i >= 0; --i) {
    Axis& axis = axes_[i];
    const std::int64_t most = max_places / inner;
    axis.box = smaller(axis.places, most);
    if (axis.places > most) {
      const auto cost = [&](std::int64_t size) {
        return size == 0 ? 0 : round_up(size * inner, kPanelColumns) + kOverhead;
      };
      std::int64_t least = INT64_MAX;
      const std::int64_t even = ceil_div(axis.places, ceil_div(axis.places, most));
      const std::int64_t spread = smaller(even / 2, kPanelColumns);
      for (std::int64_t size = even - spread; size <= smaller(most, even + spread); ++size) {
        const std::int64_t total = axis.places / size * cost(size) + cost(axis.places % size);
        if (total >= least) continue;
        least = total;
        axis.box = size;
      }
      return;
    }
    inner *= axis.box;
  }
}

/// Taps of one residue share a strip, unless they are so far apart that one each is less.
void Window::choose_strips(Axis& axis) {
  std::ranges::sort(axis.taps, {}, &Tap::offset);
  for (const bool shared : {true, false}) {
    std::map<std::int64_t, std::int64_t> known;
    axis.strips.clear();
    axis.length = axis.box;
    for (Tap& tap : axis.taps) {
      const auto [strip, is_new] = known.try_emplace(
          shared ? modulo(tap.offset, axis.step) : tap.offset, std::ssize(axis.strips));
      if (is_new) axis.strips.push_back(tap.offset);
      tap.strip = strip->second;
      axis.length =
          larger(axis.length, axis.box + (tap.offset - axis.strips[tap.strip]) / axis.step);
    }
    if (std::ssize(axis.strips) * axis.length <= std::ssize(axis.taps) * axis.box) return;
  }
}

std::int64_t Window::boxes() const {
  std::int64_t count = 1;
  for (const Axis& axis : axes_) count *= ceil_div(axis.places, axis.box);
  return count;
}

std::int64_t Window::places() const {
  return axes_[0].box * axes_[1].box * axes_[2].box * axes_[3].box;
}

std::int64_t Window::positions() const {
  std::int64_t last = 0;
  for (const Axis& axis : axes_) last += (axis.box - 1) * axis.pitch;
  return last + 1;
}

std::int64_t Window::channel_floats() const { return axes_[0].strip_pitch; }

std::int64_t Window::taps() const {
  std::vector<std::int64_t> counts(phases());
  for (const Tap& tap : axes_[3].taps) ++counts[tap.phase];
  return std::ranges::max(counts) * std::ssize(axes_[1].taps) * std::ssize(axes_[2].taps);
}

std::int64_t Window::column_taps() const {
  const Axis& axis = axes_[2];
  const std::int64_t taps = std::ssize(axis.taps);
  return axis.strips.size() == 1 && axis.length == axis.box + taps - 1 && axis.box >= 4 ? taps : 0;
}

std::vector<Steps> Window::steps(std::int64_t channels) const {
  const auto offset = [](const Axis& axis, const Tap& tap) {
    return tap.strip * axis.strip_pitch +
           (tap.offset - axis.strips[tap.strip]) / axis.step * axis.pitch;
  };
  const auto& given = pass_.shape.axes;
  std::vector<Steps> all(phases());
  for (const Tap& x : axes_[3].taps) ++all[x.phase].row_taps;
  for (const Tap& z : axes_[1].taps) {
    for (const Tap& y : axes_[2].taps) {
      for (const Tap& x : axes_[3].taps) {
        Steps& steps = all[x.phase];
        ++steps.taps;
        steps.offsets.push_back(offset(axes_[1], z) + offset(axes_[2], y) + offset(axes_[3], x));
        steps.indices.push_back((z.index * given[1].taps + y.index) * given[2].taps + x.index);
      }
    }
  }
  const std::int64_t weight_stride = pass_.weight_start(0, 1, 0);
  for (Steps& steps : all) {
    steps.offsets.resize(channels * steps.taps);
    steps.indices.resize(channels * steps.taps);
    for (std::int64_t i = steps.taps; i < channels * steps.taps; ++i) {
      steps.offsets[i] = steps.offsets[i - steps.taps] + channel_floats();
      steps.indices[i] = steps.indices[i - steps.taps] + weight_stride;
    }
  }
  return all;
}

Box::Box(const Window& window, std::int64_t channels)
    : window_(window),
      floats_(channels * window.channel_floats() + kSpareFloats),
      staged_(floats_ * kWordBytes) {}

bool Box::move_to(std::int64_t index) {
  if (index == index_) return false;
  const bool is_first = std::exchange(index_, index) < 0;
  for (int i = 3; i >= 0; --i) {
    const Window::Axis& axis = window_.axes_[i];
    const std::int64_t boxes = ceil_div(axis.places, axis.box);
    corner_[i] = index % boxes * axis.box;
    size_[i] = smaller(axis.box, axis.places - corner_[i]);
    index /= boxes;
  }
  find_rows();
  find_source();
  // Staging writes only zeros beside the runs, so this lasts for every channel of the box.
  if (padded_ || is_first) std::fill_n(staged_.data<float>(), floats_, 0.0F);
  return true;
}

std::int64_t Box::position(const Extents& within) const {
  std::int64_t total = 0;
  for (int i = 0; i < 4; ++i) total += within[i] * window_.axes_[i].pitch;
  return total;
}

void Box::find_rows() {
  const auto& axes = window_.axes_;
  const std::int64_t phases = window_.phases();
  const std::int64_t count = smaller(size_[3] * phases, axes[3].target - corner_[3] * phases);
  rows_.clear();
  by_place_.clear();
  by_position_.clear();
  std::int64_t place = 0;
  for (std::int64_t image = 0; image < size_[0]; ++image) {
    for (std::int64_t z = 0; z < size_[1]; ++z) {
      for (std::int64_t y = 0; y < size_[2]; ++y, place += size_[3]) {
        const Extents within{image, z, y, 0};
        std::int64_t pixel = 0;
        for (int i = 0; i < 4; ++i) {
          pixel +=
              ((corner_[i] + within[i]) * axes[i].spacing + axes[i].first) * axes[i].target_stride;
        }
        append(rows_, {position(within), place, size_[3]}, true);
        append(by_place_, {place, pixel, count}, phases == 1);
        append(by_position_, {position(within), pixel, count}, phases == 1);
      }
    }
  }
}

/// In the order of the staged channel: strip by strip, and row by row in each.
void Box::find_source() {
  const auto& axes = window_.axes_;
  source_.clear();
  padded_ = false;
  // The part of each strip that is not padding.
  std::array<std::vector<Run>, 4> parts;
  for (int i = 0; i < 4; ++i) {
    const Window::Axis& axis = axes[i];
    const std::int64_t length = axis.length - axis.box + size_[i];
    for (std::int64_t strip = 0; strip < std::ssize(axis.strips); ++strip) {
      const std::int64_t origin = axis.strips[strip] + corner_[i] * axis.step;
      const std::int64_t begin = ceil_div(larger(-origin, 0), axis.step);
      const std::int64_t end =
          smaller(length, ceil_div(larger(axis.source - origin, 0), axis.step));
      padded_ |= begin > 0 || end < length;
      if (begin >= end) continue;
      parts[i].push_back({(origin + begin * axis.step) * axis.source_stride,
                          strip * axis.strip_pitch + begin * axis.pitch, end - begin});
    }
  }
  for (const Run& z : parts[1]) {
    for (const Run& y : parts[2]) {
      for (const Run& x : parts[3]) add_source({parts[0].front(), z, y, x});
    }
  }
}

void Box::add_source(const std::array<Run, 4>& parts) {
  const auto& axes = window_.axes_;
  const auto advanced = [&](const Run& run, int i, std::int64_t at) {
    return Run{run.from + parts[i].from + at * axes[i].step * axes[i].source_stride,
               run.to + parts[i].to + at * axes[i].pitch, run.count};
  };
  for (std::int64_t image = 0; image < parts[0].count; ++image) {
    for (std::int64_t z = 0; z < parts[1].count; ++z) {
      const Run plane = advanced(advanced(parts[3], 0, image), 1, z);
      for (std::int64_t y = 0; y < parts[2].count; ++y) {
        append(source_, advanced(plane, 2, y), axes[3].step == 1);
      }
    }
  }
}

const float* Box::stage(std::int64_t group, std::int64_t first_channel,
                        std::int64_t channels) const {
  const Pass& pass = window_.pass_;
  pass.table.convolution.window.stage(
      pass.source, pass.source_start(group, first_channel), window_.axes_[3].step,
      {source_, channels, pass.source_pixels(), window_.channel_floats()}, staged_.data<float>());
  return staged_.data<float>();
}

void Box::find_vectors(std::int64_t period, std::vector<Run>& out) const {
  const std::int64_t lanes = window_.pass_.table.convolution.window.lanes;
  out.clear();
  for (const Run& row : rows_) {
    for (std::int64_t i = 0; i < row.count; i += out.back().count) {
      const std::int64_t place = row.to + i;
      out.push_back(
          {row.from + i, place, std::min({lanes, row.count - i, period - place % period})});
    }
  }
}

}  // namespace foothill::convolution
