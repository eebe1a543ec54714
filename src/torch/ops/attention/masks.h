// The sparse modes, and whether a call's mask agrees with its mode.

#pragma once

#include "torch/ops/attention/problem.h"

namespace foothill::npu::attention {

inline constexpr std::int64_t kCompressedSide = 2048;

/// Upstream's numbers. docs/guides/attention.md says what each shows.
enum SparseMode : std::int64_t {
  kMaskInBand = 0,
  kMaskAlone = 1,
  kCausalFromStart = 2,
  kCausalFromEnd = 3,
  kBandFromEnd = 4,
  kPrefix = 5,
  kCompressedPrefix = 6,
  kLastIsBand = 7,
  kFirstIsBand = 8,
  kTree = 9,
};

/// How many keys before and after the diagonal a query sees, in the modes that ask.
struct Window {
  std::int64_t before, after;
};

void check_window(const Call& call, Window window);

/// The band of one of the modes 0 to 4.
Band band_of(std::int64_t mode, Window window, const Item& item);

/// Whether a square of bytes or 16-bit floats is 0 on and below its diagonal, and nowhere else.
/// The answer is kept until something writes the mask.
bool is_fixed_triangle(const Tensor& mask);

/// Checks the fixed triangle that stands for the mask in a mode that is all band.
void check_compressed_mask(const Call& call, const Tensor& mask, std::int64_t mode);

/// Reports a mode or a window that would hide a key, in a call in which the chip ignores both.
void report_ignored_band(const Call& call, const Problem& problem, std::int64_t mode, Window window,
                         std::string_view when);

/// In mode 0 a chip skips blocks outside the band, and within the others reads only the mask.
/// Reports a mask that shows a key outside the band.
void report_mask_beyond_band(const Call& call, const Problem& problem);

}  // namespace foothill::npu::attention
