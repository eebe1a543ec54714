#include "torch/device/fallback/row_major.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "support/integers.h"

namespace foothill::npu {
namespace {

constexpr std::int64_t kTile = 32;
constexpr std::int64_t kGrainSize = 1 << 15;

/// Both passes over memory run along whole cache lines, and the strided one stays in the buffer.
template <class Element>
void transpose_tile(const Element* in, std::int64_t in_stride, Element* out,
                    std::int64_t out_stride, std::int64_t rows, std::int64_t columns) {
  std::array<std::array<Element, kTile>, kTile> tile;
  const auto copy = [&](auto row_count, auto column_count) {
    for (std::int64_t j = 0; j < column_count; ++j) {
      std::memcpy(tile[j].data(), in + j * in_stride, row_count * sizeof(Element));
    }
    for (std::int64_t i = 0; i < row_count; ++i) {
      for (std::int64_t j = 0; j < column_count; ++j) out[i * out_stride + j] = tile[j][i];
    }
  };
  constexpr std::integral_constant<std::int64_t, kTile> kWhole;
  if (rows == kTile && columns == kTile) return copy(kWhole, kWhole);
  copy(rows, columns);
}

/// `in` has a stride of 1 in its last dimension but one, and `out` in its last.
template <class Element>
void transpose_matrices(const at::Tensor& in, const at::Tensor& out) {
  const std::int64_t rows = in.size(-2);
  const std::int64_t columns = in.size(-1);
  const std::int64_t bands = ceil_div(rows, kTile);
  const auto* const source = static_cast<const Element*>(in.const_data_ptr());
  auto* const target = static_cast<Element*>(out.mutable_data_ptr());
  const std::int64_t in_stride = in.stride(-1);
  const std::int64_t out_stride = out.stride(-2);
  const std::int64_t grain = ceil_div(kGrainSize, kTile * columns);
  at::parallel_for(0, in.numel() / (rows * columns) * bands, grain, [&](auto begin, auto end) {
    for (std::int64_t band = begin; band < end; ++band) {
      const std::int64_t first = band % bands * kTile;
      const Element* from = source + first;
      Element* to = target + first * out_stride;
      for (std::int64_t dim = in.dim() - 3, rest = band / bands; dim >= 0; --dim) {
        from += rest % in.size(dim) * in.stride(dim);
        to += rest % in.size(dim) * out.stride(dim);
        rest /= in.size(dim);
      }
      for (std::int64_t j = 0; j < columns; j += kTile) {
        transpose_tile(from + j * in_stride, in_stride, to + j, out_stride,
                       std::min(kTile, rows - first), std::min(kTile, columns - j));
      }
    }
  });
}

}  // namespace

at::Tensor row_major_copy(const at::Tensor& tensor) {
  std::int64_t dense = tensor.dim() - 2;
  while (dense >= 0 && (tensor.stride(dense) != 1 || tensor.size(dense) == 1)) --dense;
  const bool is_plain = !tensor.is_conj() && !tensor.is_neg() && !tensor.is_quantized() &&
                        !tensor._is_zerotensor() && tensor.itemsize() <= sizeof(std::uint64_t);
  if (dense < 0 || !is_plain || tensor.numel() < kTile * kTile ||
      std::min(tensor.size(dense), tensor.size(-1)) < 4) {
    return tensor.contiguous();
  }
  at::Tensor out = tensor.new_empty(tensor.sizes());
  const auto transpose = tensor.itemsize() == 1   ? transpose_matrices<std::uint8_t>
                         : tensor.itemsize() == 2 ? transpose_matrices<std::uint16_t>
                         : tensor.itemsize() == 4 ? transpose_matrices<std::uint32_t>
                                                  : transpose_matrices<std::uint64_t>;
  transpose(tensor.transpose(dense, -2), out.transpose(dense, -2));
  return out;
}

}  // namespace foothill::npu
