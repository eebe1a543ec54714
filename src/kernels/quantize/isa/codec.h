// Between floats and codes, a lane for each.

#pragma once

#include "kernels/quantize/codes.h"
#include "kernels/simd/elements.h"

namespace foothill::FOOTHILL_TARGET {

inline constexpr int kFractionBits = 23;
inline constexpr int kExponentBias = 127;
inline constexpr std::int32_t kInfinityBits = 0x7F800000;
inline constexpr std::int32_t kNanBits = 0x7FC00000;

FOOTHILL_INLINE Ints exponent_of(Floats size) {
  return (as<Ints>(size) >> kFractionBits) - kExponentBias;
}

FOOTHILL_INLINE Floats power_of_two(Ints exponent) {
  return as<Floats>((exponent + kExponentBias) << kFractionBits);
}

FOOTHILL_INLINE Ints sign_bit(Floats x) { return as<Ints>(as<Words>(x) >> 31); }

FOOTHILL_INLINE Floats with_sign(Ints size, Ints sign) {
  return as<Floats>(as<Words>(size) | as<Words>(sign) << 31);
}

/// A code's magnitude counts the steps up from zero, so a fraction that rounds up carries into the
/// exponent by itself.
template <Code kCode>
FOOTHILL_INLINE Ints encode_small_float(Floats x, Rounding rounding) {
  constexpr CodeTraits kTraits = traits(kCode);
  const Floats size = min(abs(x), splat(kTraits.largest));
  const Ints exponent = exponent_of(max(size, power_of_two(splat(kTraits.min_exponent))));
  const Floats steps = size * power_of_two(kTraits.fraction_bits - exponent);
  Ints whole = round_to_ints(steps);
  if (rounding == Rounding::kNearestAway) {
    whole = steps - to_floats(whole) == 0.5F ? whole + 1 : whole;
  } else if (rounding == Rounding::kDown) {
    const Ints below = to_floats(whole) > steps ? whole - 1 : whole;
    const Ints above = to_floats(whole) < steps ? whole + 1 : whole;
    whole = x < 0.0F ? above : below;
  }
  const Ints magnitude = ((exponent - kTraits.min_exponent) << kTraits.fraction_bits) + whole;
  const Ints code = magnitude | sign_bit(x) << (kTraits.bits - 1);
  return is_nan(x) ? splat(kTraits.bits == 8 ? 0x7F : 0) : code;
}

template <Code kCode>
FOOTHILL_INLINE Floats decode_small_float(Ints code) {
  constexpr CodeTraits kTraits = traits(kCode);
  const Ints magnitude = code & ((1 << (kTraits.bits - 1)) - 1);
  const Floats step = power_of_two(splat(kTraits.min_exponent - kTraits.fraction_bits));
  const Ints normal = (magnitude << (kFractionBits - kTraits.fraction_bits)) +
                      ((kTraits.min_exponent - 1 + kExponentBias) << kFractionBits);
  Ints size =
      magnitude < (1 << kTraits.fraction_bits) ? as<Ints>(to_floats(magnitude) * step) : normal;
  if constexpr (kCode == Code::kE4M3) size = magnitude == 0x7F ? splat(kNanBits) : size;
  if constexpr (kCode == Code::kE5M2) size = magnitude >= 0x7C ? size | kInfinityBits : size;
  return with_sign(size, code >> (kTraits.bits - 1));
}

// HiFloat8. After the sign, a prefix says how the other bits are shared between an exponent E,
// whose sign is s and whose magnitude's leading 1 is implied, and a fraction f:
//
//   11 s eee f   |E| = 8 to 15      001 s fff   |E| = 1
//   10 s ee ff   |E| = 4 to 7       0001 fff    E = 0
//   01 s e fff   |E| = 2 or 3       0000 eee    2^(eee - 23), or zero
//
// Negative zero stands for NaN, and 1.5 * 2^15 for infinity.

inline constexpr std::int32_t kHiFloat8Nan = 0x80;
inline constexpr std::int32_t kHiFloat8Infinity = 0x6F;

FOOTHILL_INLINE Ints encode_hifloat8(Floats x, bool overflows) {
  const Floats limit = splat(overflows ? 0x1.8p15F : 0x1p15F);
  const Floats size = max(min(abs(x), limit), splat(0x1p-22F));
  const auto distance_of = [](Ints exponent) { return exponent < 0 ? -exponent : exponent; };
  const Ints coarse = distance_of(exponent_of(size));
  const Ints half_step = coarse < 4    ? splat(1 << 19)
                         : coarse < 8  ? splat(1 << 20)
                         : coarse < 16 ? splat(1 << 21)
                                       : splat(1 << 22);
  const Ints rounded = (as<Ints>(size) + half_step) & -(half_step + half_step);

  const Ints exponent = exponent_of(as<Floats>(rounded));
  const Ints distance = distance_of(exponent);
  const Ints below_one = (exponent < 0) & 0x10;
  const Ints fraction = rounded >> 20 & 7;
  const Ints magnitude = distance == 0   ? 0x08 | fraction
                         : distance == 1 ? 0x10 | below_one >> 1 | fraction
                         : distance < 4  ? 0x20 | below_one | (distance & 1) << 3 | fraction
                         : distance < 8  ? 0x40 | below_one | (distance & 3) << 2 | fraction >> 1
                         : distance < 16 ? 0x60 | below_one | (distance & 7) << 1 | fraction >> 2
                                         : exponent + 23;
  const Ints code = abs(x) < 0x1p-23F ? Ints{} : magnitude | sign_bit(x) << 7;
  return is_nan(x) ? splat(kHiFloat8Nan) : code;
}

FOOTHILL_INLINE Floats decode_hifloat8(Ints code) {
  const Ints magnitude = code & 0x7F;
  const Ints distance = magnitude >= 0x60   ? 8 | (code >> 1 & 7)
                        : magnitude >= 0x40 ? 4 | (code >> 2 & 3)
                        : magnitude >= 0x20 ? 2 | (code >> 3 & 1)
                                            : magnitude >> 4;
  const Ints below_one = (magnitude >= 0x20 ? code & 0x10 : code & 0x08) != 0;
  const Ints fraction = (magnitude >= 0x60 ? code << 2 : magnitude >= 0x40 ? code << 1 : code) & 7;
  const Ints normal = as<Ints>(power_of_two(below_one ? -distance : distance)) | fraction << 20;
  const Ints size = magnitude == 0                   ? (code != 0) & kNanBits
                    : magnitude < 8                  ? as<Ints>(power_of_two(magnitude - 23))
                    : magnitude == kHiFloat8Infinity ? splat(kInfinityBits)
                                                     : normal;
  return with_sign(size, code >> 7);
}

/// Only the code's own bits of a lane mean anything.
template <Code kCode>
FOOTHILL_INLINE Ints encode_lanes(Floats x, Rounding rounding) {
  constexpr CodeTraits kTraits = traits(kCode);
  if constexpr (kCode == Code::kInt32) {
    return x >= 0x1p31F ? splat(INT32_MAX) : saturate(x, kTraits.lowest, kTraits.largest);
  } else if constexpr (is_integer(kCode)) {
    return saturate(x, kTraits.lowest, kTraits.largest);
  } else if constexpr (kCode == Code::kHiFloat8) {
    return encode_hifloat8(x, rounding == Rounding::kOverflowing);
  } else {
    return encode_small_float<kCode>(x, rounding);
  }
}

/// Four vectors as one of bytes, each as saturate() gives it.
FOOTHILL_INLINE Words saturate_to_int8(const Floats (&x)[4]) {
#if FOOTHILL_VECTOR_BYTES == 32
  // Packing saturates, and a float too negative to convert becomes the least integer.
  const auto whole = [&](int i) {
    return as<Native>(round_to_ints(is_nan(x[i]) ? Floats{} : min(x[i], splat(127.0F))));
  };
  const auto bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole(0), whole(1)),
                                        _mm256_packs_epi32(whole(2), whole(3)));
  return __builtin_shufflevector(as<Words>(bytes), Words{}, 0, 4, 1, 5, 2, 6, 3, 7);
#else
  ByteLanes bytes[4];
  FOOTHILL_UNROLL
  for (int i = 0; i < 4; ++i) bytes[i] = low_bytes(saturate(x[i], -128, 127));
  return load<Words>(bytes);
#endif
}

/// Takes codes that are sign-extended.
template <Code kCode>
FOOTHILL_INLINE Floats decode_lanes(Ints code) {
  if constexpr (kCode == Code::kUInt8) {
    return to_floats(code & 0xFF);
  } else if constexpr (is_integer(kCode)) {
    return to_floats(code);
  } else if constexpr (kCode == Code::kHiFloat8) {
    return decode_hifloat8(code);
  } else if constexpr (kCode == Code::kE8M0) {
    // Codes 0 and 255 need the first bit of the fraction: they are 2^-127 and NaN.
    const Ints ends = (code == 0) | (code == -1);
    return as<Floats>((code & 0xFF) << kFractionBits | (ends & 1 << (kFractionBits - 1)));
  } else {
    return decode_small_float<kCode>(code);
  }
}

/// Loads codes `index` to `index + count`, sign-extended.
template <int kBits, class Count>
FOOTHILL_INLINE Ints load_codes(const void* array, std::int64_t index, Count count) {
  const auto* address = static_cast<const std::byte*>(array) + (index * kBits >> 3);
  if constexpr (!std::is_same_v<Count, AllLanes>) {
    std::byte padded[kVectorBytes] = {};
    std::memcpy(padded, address, (count * kBits + 7) / 8);
    return load_codes<kBits>(padded, 0, AllLanes{});
  } else if constexpr (kBits == 4) {
    return load_int4(address);
  } else if constexpr (kBits == 8) {
    return load_int8(address);
  } else {
    return load<Ints>(address);
  }
}

template <int kBits, class Count>
FOOTHILL_INLINE void store_codes(void* array, std::int64_t index, Count count, Ints codes) {
  auto* address = static_cast<std::byte*>(array) + (index * kBits >> 3);
  if constexpr (!std::is_same_v<Count, AllLanes>) {
    std::byte padded[kVectorBytes];
    store_codes<kBits>(padded, 0, AllLanes{}, lane_indices() < count ? codes : Ints{});
    std::memcpy(address, padded, (count * kBits + 7) / 8);
  } else if constexpr (kBits == 4) {
    store_nibbles(address, codes);
  } else if constexpr (kBits == 8) {
    store(address, low_bytes(codes));
  } else {
    store(address, codes);
  }
}

}  // namespace foothill::FOOTHILL_TARGET
