// How elements in memory become the words of a packed operand.
//
// A "lane" is a row of the left operand or a column of the right one. An encoding reads memory in
// two ways, and gives a vector for each of its planes:
//
//   along   the depth is contiguous: kLanes words of one lane
//   across  the lanes are contiguous: one word of kGroup * kLanes lanes, shuffled until order()

#pragma once

#include "kernels/gemm/microkernel.h"
#include "kernels/simd/dot.h"
#include "kernels/simd/elements.h"
#include "kernels/simd/shuffle.h"
#include "kernels/views.h"

namespace foothill::FOOTHILL_TARGET {

enum class Side : std::uint8_t { kLeft, kRight };

/// One float32 to a word.
struct FloatWords {
  static constexpr int kDepth = 1;
  static constexpr int kPlanes = 1;
  static constexpr bool kIsInteger = false;
  template <DType>
  static constexpr int kGroup = 1;

  template <Side>
  FOOTHILL_INLINE static void encode(const Floats (&values)[1], Words (&out)[1]) {
    out[0] = as<Words>(values[0]);
  }
  template <DType kType, Side>
  FOOTHILL_INLINE static void along(const std::byte* in, Words (&out)[1]) {
    out[0] = as<Words>(load_floats<kType>(in));
  }
  template <DType kType, Side>
  FOOTHILL_INLINE static void across(const std::byte* in, std::int64_t /*stride*/,
                                     Words (&out)[1][1]) {
    out[0][0] = as<Words>(load_floats<kType>(in));
  }
  FOOTHILL_INLINE static void order(Words (& /*group*/)[1]) {}
};

/// Four bytes to a word: signed on the left, and with an offset added on the right. With two
/// planes, the even and the odd bytes as 16-bit pairs, for targets that cannot sum bytes exactly.
template <int kPlaneCount, bool kOffsetsInt8 = true>
struct ByteWords {
  static constexpr int kDepth = 4;
  static constexpr int kPlanes = kPlaneCount;
  static constexpr bool kIsInteger = true;
  template <DType kType>
  static constexpr int kGroup = 32 / bits(kType);

  template <Side kSide>
  FOOTHILL_INLINE static Words plane(int index, Words bytes) {
    if constexpr (kPlanes == 1) {
      return bytes;
    } else if constexpr (kSide == Side::kLeft) {
      return as<Words>(index == 0 ? even_bytes(bytes) : odd_bytes(bytes));
    } else {
      return as<Words>(index == 0 ? even_unsigned_bytes(bytes) : odd_unsigned_bytes(bytes));
    }
  }

  /// The sum of the elements in each word of a left plane.
  FOOTHILL_INLINE static Words total(Words words) {
    if constexpr (kPlanes == 1) return add_pairs(dot_byte_pairs(splat(0x01010101U), words));
    return add_pairs(as<Shorts>(words));
  }

  template <DType kType, Side kSide>
  FOOTHILL_INLINE static void along(const std::byte* in, Words (&out)[kPlanes]) {
    Words bytes;
    if constexpr (kType == DType::kInt8) {
      bytes = with_offset<kType, kSide>(load<Words>(in));
    } else {
      const auto pairs = as<Words>(load_unsigned_shorts(in));
      bytes = nibbles<kSide>((pairs | pairs << 4) ^ 0x88888888);
    }
    FOOTHILL_UNROLL
    for (int p = 0; p < kPlanes; ++p) out[p] = plane<kSide>(p, bytes);
  }

  template <DType kType, Side kSide>
  FOOTHILL_INLINE static void across(const std::byte* in, std::int64_t stride,
                                     Words (&out)[kPlanes][kGroup<kType>]) {
    Words rows[4];
    FOOTHILL_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = with_offset<kType, kSide>(load<Words>(in + i * stride));
    Words zipped[4];
    zip_four<std::uint8_t, std::uint16_t>(rows, zipped, 1);
    FOOTHILL_UNROLL
    for (int i = 0; i < kGroup<kType>; ++i) {
      const Words bytes =
          kType == DType::kInt8 ? zipped[i % 4] : nibbles<kSide>(zipped[i / 2] >> i % 2 * 4);
      FOOTHILL_UNROLL
      for (int p = 0; p < kPlanes; ++p) out[p][i] = plane<kSide>(p, bytes);
    }
  }

  /// Only moves whole words, so it can be left until they have been multiplied and summed.
  template <int kCount>
  FOOTHILL_INLINE static void order(Words (&group)[kCount]) {
    if constexpr (kCount == kGroup<DType::kInt4>) {
      FOOTHILL_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        const Words even = group[i];
        group[i] = zip<std::uint32_t, 0>(even, group[i + 1]);
        group[i + 1] = zip<std::uint32_t, 1>(even, group[i + 1]);
      }
    }
    transpose_parts(group);
  }

 private:
  /// Flipping the sign bit adds the offset. Nibbles get it on both sides, as a step to their sign.
  template <DType kType, Side kSide>
  FOOTHILL_INLINE static Words with_offset(Words raw) {
    if constexpr (kType == DType::kInt4) return raw ^ 0x88888888;
    return kSide == Side::kRight && kOffsetsInt8 ? raw ^ 0x80808080 : raw;
  }

  /// Bytes from the low nibbles, which have their offset.
  template <Side kSide>
  FOOTHILL_INLINE static Words nibbles(Words offset) {
    const Words low = offset & 0x0F0F0F0F;
    return kSide == Side::kRight ? low : as<Words>(as<Vec<std::int8_t>>(low) - 8);
  }
};

/// kRows runs of kLength elements that are safe to read: the source itself or, at a ragged edge, a
/// copy that is padded with zeros.
template <DType kType, int kRows, int kLength>
struct Patch {
  static constexpr std::int64_t kRunBytes = bytes(kType, kLength);

  FOOTHILL_INLINE Patch(const std::byte* source, std::int64_t source_stride, std::int64_t rows,
                        std::int64_t length)
      : data(source), stride(source_stride) {
    if (rows >= kRows && length >= kLength) [[likely]]
      return;
    copy_padded(source, stride, {rows, length * bits(kType)}, copy, {kRows, kRunBytes * 8});
    data = copy;
    stride = kRunBytes;
  }

  const std::byte* data;
  std::int64_t stride;
  std::byte copy[kRows * kRunBytes];
};

/// Calls `function.operator()<dtype>()` for the types that an encoding reads.
template <class Encoding, class Function>
FOOTHILL_INLINE void with_source_type(DType dtype, Function&& function) {
  if constexpr (Encoding::kIsInteger) {
    with_constant<DType::kInt8, DType::kInt4>(dtype, function);
  } else {
    with_float_type(dtype, function);
  }
}

/// Where word `word` of plane `plane` lies, from the start of its row of a left panel.
template <class Encoding>
FOOTHILL_INLINE std::int64_t left_word(std::int64_t panel_rows, std::uint64_t word, int plane) {
  return (word / kLineWords * Encoding::kPlanes + plane) * panel_rows * kLineBytes +
         word % kLineWords * kWordBytes;
}

/// The same for a column of a right panel.
template <class Encoding>
FOOTHILL_INLINE std::int64_t right_word(std::uint64_t word, int plane) {
  return (word / kLineWords * Encoding::kPlanes + plane) * kSquareBytes +
         word % kLineWords * kLineBytes;
}

}  // namespace foothill::FOOTHILL_TARGET
