// Whether a call's mask and its sparse mode agree.

#pragma once

#include "torch/ops/attention/problem.h"

namespace foothill::npu::attention {

inline constexpr std::int64_t kCompressedSide = 2048;

/// Whether a square of bytes or 16-bit floats is 0 on and below its diagonal, and nowhere else.
/// The answer is kept until something writes the mask.
bool is_causal_triangle(const Tensor& mask);

/// Checks the fixed triangle that stands for the mask in a mode that is all band.
void check_compressed_mask(const Call& call, const Tensor& mask, std::int64_t mode);

/// Reports a mode or a window that would hide a key, in a call in which the chip ignores both.
void report_ignored_band(const char* op, const Problem& problem, std::int64_t mode, Window window,
                         std::string_view when);

/// In mode 0 a chip skips blocks outside the band, and within the others reads only the mask.
/// Reports a mask that shows a key outside the band.
void report_mask_beyond_band(const char* op, const Problem& problem);

}  // namespace foothill::npu::attention
