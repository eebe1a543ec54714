#pragma once

#include <cstdint>

namespace foothill {

/// std::min and std::max by value, and for mixed integer types.
constexpr std::int64_t smaller(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
constexpr std::int64_t larger(std::int64_t a, std::int64_t b) { return a < b ? b : a; }

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t step) {
  return ceil_div(value, step) * step;
}

constexpr std::int64_t round_down(std::int64_t value, std::int64_t step) {
  return value / step * step;
}

/// The multiple of `step` that cuts `total` into at most `parts` pieces of nearly one size.
constexpr std::int64_t piece_size(std::int64_t total, std::int64_t parts, std::int64_t step) {
  return round_up(ceil_div(total, parts), step);
}

}  // namespace foothill
