// Products that read staged pixels where they lie. Most of their loads are unaligned, and those are
// the limit, so each serves as many sums as it can.

#include "kernels/simd/shuffle.h"
#include "kernels/table.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

constexpr std::int64_t kStencilRows = 4;

template <int kRows>
void apply_to_rows(const Stencil stencil, bool accumulate) {
  constexpr int kVectors = kRows == 3 ? 3 : 8 / kRows;
  static_assert(kVectors * kLanes <= kSpareFloats);
  for (std::int64_t column = 0; column < stencil.columns; column += kVectors * kLanes) {
    Floats sums[kRows * kVectors] = {};
    for (std::int64_t step = 0; step < stencil.steps; ++step) {
      const float* pixels = stencil.staged + stencil.offsets[step] + column;
      const float* weights = stencil.weights + stencil.indices[step];
      FOOTHILL_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i] = multiply_add(splat(weights[i / kVectors * stencil.weight_stride]),
                               load<Floats>(pixels + i % kVectors * kLanes), sums[i]);
      }
    }
    FOOTHILL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      float* out =
          stencil.sums + i / kVectors * stencil.sums_stride + column + i % kVectors * kLanes;
      store(out, accumulate ? sums[i] + load<Floats>(out) : sums[i]);
    }
  }
}

void apply(const Stencil& stencil, bool accumulate) {
  Stencil part = stencil;
  for (std::int64_t row = 0; row < stencil.rows; row += kStencilRows) {
    with_constant<1, 2, 3, 4>(smaller(stencil.rows - row, kStencilRows),
                              [&]<int kRows> { apply_to_rows<kRows>(part, accumulate); });
    part.weights += kStencilRows * part.weight_stride;
    part.sums += kStencilRows * part.sums_stride;
  }
}

/// One vector of kHeight rows of a plane.
template <int kTaps, int kHeight>
FOOTHILL_INLINE void slide_tile(const Stencil& stencil, const StencilPlane& plane,
                                std::int64_t corner) {
  Floats sums[kHeight] = {};
  for (std::int64_t first = 0; first < stencil.steps; first += kTaps * plane.row_taps) {
    for (std::int64_t step = first; step < first + plane.row_taps; ++step) {
      Floats weights[kTaps];
      FOOTHILL_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        weights[t] = splat(stencil.weights[stencil.indices[step + t * plane.row_taps]]);
      }
      const float* column = stencil.staged + stencil.offsets[step] + corner;
      FOOTHILL_UNROLL
      for (int y = 0; y < kHeight + kTaps - 1; ++y, column += plane.pitch) {
        auto pixels = load<Floats>(column);
        pin(pixels);
        FOOTHILL_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          if (y - t >= 0 && y - t < kHeight)
            sums[y - t] = multiply_add(weights[t], pixels, sums[y - t]);
        }
      }
    }
  }
  FOOTHILL_UNROLL
  for (int y = 0; y < kHeight; ++y) store(stencil.sums + corner + y * plane.pitch, sums[y]);
}

template <int kTaps, int kHeight>
[[gnu::noinline]] void slide_rows(const Stencil stencil, const StencilPlane plane,
                                  std::int64_t start) {
  // A vector that runs into the next row computes that row's sums, so it does no harm.
  for (std::int64_t x = 0; x < stencil.columns; x += kLanes) {
    slide_tile<kTaps, kHeight>(stencil, plane, start + x);
  }
}

void slide(const Stencil& stencil, const StencilPlane& plane) {
  constexpr std::int64_t kMaxHeight = 8;
  for (std::int64_t y = 0; y < plane.height;) {
    const std::int64_t left = plane.height - y;
    const std::int64_t height = left > 2 * kMaxHeight ? kMaxHeight
                                : left > kMaxHeight   ? (left + 1) / 2
                                                      : left;
    with_constant<3, 5, 7>(plane.column_taps, [&]<int kTaps> {
      with_constant<1, 2, 3, 4, 5, 6, 7, 8>(height, [&]<int kHeight> {
        slide_rows<kTaps, kHeight>(stencil, plane, y * plane.pitch);
      });
    });
    y += height;
  }
}

/// Fits kSteps weights of kRows rows, from `row` and `first` on.
template <int kRows, int kSteps>
void fit_tile(const Stencil& stencil, const std::uint32_t* used, std::int64_t row,
              std::int64_t first) {
  constexpr int kVectors = kRows == 1 ? 2 : 1;
  const float* gradient = stencil.sums + row * stencil.sums_stride;
  Floats sums[kRows][kSteps][kVectors] = {};
  for (std::int64_t column = 0; column < stencil.columns; column += kVectors * kLanes) {
    FOOTHILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const std::int64_t at = column + v * kLanes;
      Floats pixels[kSteps];
      FOOTHILL_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        // An unused column's pixel may be infinite, so a gradient of 0 does not hide it.
        pixels[s] = as<Floats>(load<Words>(stencil.staged + stencil.offsets[first + s] + at) &
                               load<Words>(used + at));
      }
      FOOTHILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        auto factor = load<Floats>(gradient + r * stencil.sums_stride + at);
        pin(factor);
        FOOTHILL_UNROLL
        for (int s = 0; s < kSteps; ++s)
          sums[r][s][v] = multiply_add(pixels[s], factor, sums[r][s][v]);
      }
    }
  }
  FOOTHILL_UNROLL
  for (int i = 0; i < kRows * kSteps; ++i) {
    const auto& parts = sums[i / kSteps][i % kSteps];
    stencil.weights[(row + i / kSteps) * stencil.weight_stride +
                    stencil.indices[first + i % kSteps]] +=
        reduce(kVectors == 1 ? parts[0] : parts[0] + parts[kVectors - 1], kAdd);
  }
}

void fit(const Stencil& stencil, const std::uint32_t* used) {
  for (std::int64_t row = 0; row < stencil.rows; row += kStencilRows) {
    with_constant<1, 2, 3, 4>(smaller(stencil.rows - row, kStencilRows), [&]<int kRows> {
      constexpr int kMaxSteps = kRows <= 2 ? 5 : 3;
      for (std::int64_t first = 0; first < stencil.steps; first += kMaxSteps) {
        with_constant<1, 2, 3, 4, 5>(smaller(stencil.steps - first, kMaxSteps), [&]<int kSteps> {
          if constexpr (kSteps <= kMaxSteps) fit_tile<kRows, kSteps>(stencil, used, row, first);
        });
      }
    });
  }
}

}  // namespace

void install_stencil_steps(KernelTable& table) { table.convolution.stencil = {apply, slide, fit}; }

}  // namespace foothill::FOOTHILL_TARGET
