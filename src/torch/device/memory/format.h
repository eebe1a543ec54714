#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace foothill::npu {

/// Upstream's storage formats. Here a format is a tag on the storage, shared by its views, and the
/// bytes always stay in their logical order.
enum class Format : std::int8_t {
  kNchw = 0,
  kNhwc = 1,
  kNd = 2,
  kNc1hwc0 = 3,
  kFractalZ = 4,
  kNdhwc = 27,
  kFractalNz = 29,
  kNcdhw = 30,
  kNdc1hwc0 = 32,
  kFractalZ3d = 33,
  kFractalNzC016 = 50,
  kFractalNzC032 = 51,
  kFractalNzC02 = 52,
  kFractalNzC04 = 53,
  kFractalNzC08 = 54,
};

/// The format of a new tensor.
constexpr Format default_format(std::int64_t rank) {
  if (rank == 4) return Format::kNchw;
  return rank == 5 ? Format::kNcdhw : Format::kNd;
}

/// Whether a chip too would hold the bytes in their logical order.
constexpr bool is_base(Format format) {
  return format == Format::kNd || format == Format::kNchw || format == Format::kNhwc ||
         format == Format::kNcdhw;
}

/// FRACTAL_NZ, with any block width.
constexpr bool is_nz(Format format) {
  return format == Format::kFractalNz || format >= Format::kFractalNzC016;
}

/// The tag on a tensor's storage. Meta and CPU tensors report the default for their rank.
Format format_of(const at::Tensor& tensor);

/// Tags the storage of an npu tensor.
void set_format(const at::Tensor& tensor, Format format);

}  // namespace foothill::npu
