// The geometry of the direct method.
//
// A task computes a *box* of places in the target. It *stages* the part of the source that they
// read: widened, padded with zeros, and with each stride's residues in *strips* of their own. Each
// tap then reads the staged channel at one offset from a place's own position.
//
// In a transposed convolution, target pixels that differ modulo the stride take different taps.
// The *phases* of the last axis share a place, and those of the others have windows of their own.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/convolution/pass.h"
#include "support/memory.h"

namespace foothill::convolution {

/// Along the batch and the three axes.
using Extents = std::array<std::int64_t, 4>;

/// The rows of a product's right operand, for one phase: each tap of each channel.
struct Steps {
  std::int64_t taps = 0;
  std::int64_t row_taps = 0;          ///< Along the last axis.
  std::vector<std::int64_t> offsets;  ///< In the staged channels.
  std::vector<std::int64_t> indices;  ///< In the weights.
};

class Window {
 public:
  /// A box has at most about `max_places`. `phases` are those of the first two axes.
  Window(const Pass& pass, std::int64_t max_places, std::array<std::int64_t, 2> phases = {});

  /// How many phases an axis has.
  static std::int64_t phases(const Pass& pass, int axis);

  std::int64_t phases() const { return axes_[3].spacing; }
  std::int64_t boxes() const;
  /// Of a whole box.
  std::int64_t places() const;
  /// From a whole box's first position to past its last.
  std::int64_t positions() const;
  /// Of a staged channel.
  std::int64_t channel_floats() const;
  /// Of the phase that has most.
  std::int64_t taps() const;
  /// Along the middle axis, if they read consecutive rows of a box that has several. Otherwise 0.
  std::int64_t column_taps() const;
  /// For each phase.
  std::vector<Steps> steps(std::int64_t channels) const;

 private:
  friend class Box;

  struct Tap {
    std::int64_t index = 0;
    std::int64_t phase = 0;
    std::int64_t offset = 0;  ///< The source pixel that it reads for place 0.
    std::int64_t strip = 0;
  };

  struct Axis {
    std::int64_t source = 1;  ///< The size, and the stride.
    std::int64_t source_stride = 0;
    std::int64_t step = 1;  ///< In the source, from one place to the next.
    std::int64_t target = 1;
    std::int64_t target_stride = 0;
    std::int64_t first = 0;    ///< The target pixel of place 0.
    std::int64_t spacing = 1;  ///< In the target, from one place to the next.
    std::int64_t places = 1;
    std::vector<Tap> taps = {{}};

    std::int64_t box = 1;
    std::vector<std::int64_t> strips = {};  ///< The source pixel at which each starts, for place 0.
    std::int64_t length = 1;                ///< Of a strip.
    std::int64_t pitch = 1;                 ///< In a staged channel, from one pixel to the next.
    std::int64_t strip_pitch = 1;
  };

  static Axis describe(const Pass& pass, int axis, std::int64_t phase);
  void choose_box(std::int64_t max_places);
  static void choose_strips(Axis& axis);

  const Pass& pass_;
  std::array<Axis, 4> axes_;
};

/// One thread's current box, and its staged source.
class Box {
 public:
  Box(const Window& window, std::int64_t channels);

  /// Returns whether that is another box.
  bool move_to(std::int64_t index);

  const float* stage(std::int64_t group, std::int64_t first_channel, std::int64_t channels) const;

  const Extents& size() const { return size_; }
  /// Where a place of the box lies in a staged channel.
  std::int64_t position(const Extents& within) const;
  std::int64_t places() const { return rows_.back().to + rows_.back().count; }
  std::int64_t positions() const { return rows_.back().from + rows_.back().count; }

  /// From positions to places, which are numbered without gaps.
  std::span<const Run> rows() const { return rows_; }
  /// The same as single vectors. None starts before a multiple of `period` and ends after it.
  void find_vectors(std::int64_t period, std::vector<Run>& out) const;
  /// To the target's first channel.
  std::span<const Run> target_by_place() const { return by_place_; }
  std::span<const Run> target_by_position() const { return by_position_; }

 private:
  void find_rows();
  void find_source();
  void add_source(const std::array<Run, 4>& parts);

  const Window& window_;
  std::int64_t floats_;
  Scratch staged_;
  std::int64_t index_ = -1;
  Extents corner_{};
  Extents size_{};
  bool padded_ = false;
  std::vector<Run> source_;
  std::vector<Run> rows_;
  std::vector<Run> by_place_;
  std::vector<Run> by_position_;
};

}  // namespace foothill::convolution
