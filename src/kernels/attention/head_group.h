#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/attention/attention.h"
#include "kernels/table.h"

namespace foothill {

/// Keys are taken this many at a time, so that a strip of their scores stays in L1.
inline constexpr std::int64_t kKeyBlock = 256;
/// One line more than a block, so that the rows of a strip do not share cache sets.
inline constexpr std::int64_t kScoreStride = kKeyBlock + kLineWords;

/// Rows or keys from `begin` up to `end`.
struct Span {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

/// The query heads that share one key head, in one sequence. Their queries form one matrix, in
/// which row `query * group size + head` lies beside the other heads of that query: they then
/// share packed keys, and a run of rows sees nearly the same ones.
class HeadGroup {
 public:
  HeadGroup(const Attention& attention, const KernelTable& table, std::int64_t sequence,
            std::int64_t key_head);

  const Sequence& sequence() const { return sequence_; }
  std::int64_t rows() const { return sequence_.queries * size_; }
  std::int64_t head_of(std::int64_t row) const { return key_head_ * size_ + row % size_; }

  /// The first byte of a row of something that is shaped like the queries.
  template <class T>
  auto* query_row(const Rows<T>& rows, DType dtype, std::int64_t row) const {
    return as_bytes(rows.data) + bytes(dtype, offset_of(rows, row));
  }
  /// The same, where the type is known.
  template <class T>
  T* typed_row(const Rows<T>& rows, std::int64_t row) const {
    return rows.data + offset_of(rows, row);
  }
  /// The first byte of a row of something that is shaped like the keys.
  template <class T>
  auto* key_row(const Rows<T>& rows, DType dtype, std::int64_t key) const {
    return as_bytes(rows.data) + bytes(dtype, key_offset_of(rows, key));
  }

  /// Rows as a matrix. These read in place if they can, and otherwise copy into `spare`, which
  /// has room for that many float32 elements.
  Matrix queries(Span rows, std::byte* spare) const;
  Matrix like_output(const Rows<const void>& source, Span rows, std::byte* spare) const;
  Matrix keys(Span keys, std::byte* spare) const;
  Matrix values(Span keys, std::byte* spare) const;

  /// Starts to load rows of something that is shaped like the queries. They are short, and often
  /// far apart, so the hardware does not see them coming.
  template <class T>
  void fetch(const Rows<T>& source, DType dtype, std::int64_t width, Span rows) const {
    const std::int64_t size = bytes(dtype, width);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const std::byte* first = query_row(source, dtype, row);
      for (std::int64_t i = 0; i < size; i += kLineBytes) __builtin_prefetch(first + i, 0, 2);
    }
  }

  /// The keys that the band lets any of the rows see.
  Span band(Span rows) const;
  /// Those of `keys` that the band lets one row see.
  Span band_of(std::int64_t row, Span keys) const;
  /// The part of a block of keys that the rows must score. It starts a multiple of kKeyPadding
  /// into the block.
  Span visible(Span rows, Span block) const;

  /// The scale that a strip from prepare() still lacks.
  float pending_scale() const { return scales_first_ ? 1 : attention_.scale; }
  /// Applies the bias, the mask and the band to dot products. `keep` is room for dropout's factors.
  ScoreStrip prepare(float* scores, std::int64_t stride, Span rows, Span keys, float* keep) const;

 private:
  template <class T>
  static auto* as_bytes(T* data) {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    return reinterpret_cast<Byte*>(data);
  }
  template <class T>
  std::int64_t offset_of(const Rows<T>& rows, std::int64_t row) const {
    if (size_ == 1) return key_head_ * rows.head_stride + row * rows.token_stride;
    return head_of(row) * rows.head_stride + row / size_ * rows.token_stride;
  }
  template <class T>
  std::int64_t key_offset_of(const Rows<T>& rows, std::int64_t key) const {
    const std::int64_t head = key_head_ * rows.head_stride;
    if (rows.page_stride == 0) return head + key * rows.token_stride;
    return head + sequence_.pages[key / attention_.page_size] * rows.page_stride +
           key % attention_.page_size * rows.token_stride;
  }

  Matrix gather(const Rows<const void>& source, std::int64_t width, std::int64_t rope_width,
                Span rows, std::byte* spare) const;
  Matrix cache(const Rows<const void>& source, const CacheScales& scales, std::int64_t width,
               std::int64_t rope_width, Span keys, std::byte* spare) const;
  bool mask_hides(Span rows, Span keys) const;

  const Attention& attention_;
  const KernelTable& table_;
  Sequence sequence_;
  std::int64_t key_head_;
  std::int64_t size_;
  bool scales_first_;
};

/// The rows of a strip: whole tiles, and whole lines when they are the depth of a product.
std::int64_t strip_rows(const Microkernel& kernel);

/// The part of a packed right operand from `column` and `depth` on, which start a panel and a line.
Panels right_from(const Microkernel& kernel, Panels whole, std::int64_t depth, std::int64_t column);

}  // namespace foothill
