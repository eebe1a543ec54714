#include "torch/ops/attention/masks.h"

#include <algorithm>
#include <cstring>

#include "support/integers.h"
#include "torch/device/memory/packed_copy.h"
#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu::attention {
namespace {

/// The kinds of packed weights are not negative.
constexpr std::int64_t kPatternKind = -1;

/// Programs write 65535 or 65536 for "no limit", whatever their lengths.
constexpr std::int64_t kCustomaryNoLimit = 65535;

std::int64_t bounded(std::int64_t limit) { return std::clamp(limit, -kUnbounded, kUnbounded); }

/// Whether each row is 0 up to the diagonal and nowhere else. Rows below the square are those of
/// mode 6, whose right half is set. `kValue` has the bits that tell, without the sign of a float.
template <class Bits, Bits kValue>
bool has_fixed_pattern(const Tensor& mask) {
  const std::int64_t side = mask.size(-1);
  const std::int64_t stride = mask.stride(-1);
  Bits wrong = 0;
  for (std::int64_t i = 0; wrong == 0 && i < mask.size(-2); ++i) {
    const Bits* const row = static_cast<const Bits*>(mask.const_data_ptr()) + i * mask.stride(-2);
    const std::int64_t shown = i < side ? i + 1 : side / 2;
    for (std::int64_t j = 0; j < shown; ++j) wrong |= row[j * stride] & kValue;
    for (std::int64_t j = shown; j < side; ++j) wrong |= (row[j * stride] & kValue) == 0 ? 1 : 0;
  }
  return wrong == 0;
}

bool would_hide(std::int64_t mode, Window window, const Item& item) {
  const std::int64_t queries = item.queries.count;
  const std::int64_t keys = item.keys.count;
  // Decoding loops pass on the next_tokens=0 of their prompts, and mean all keys.
  if (mode == kMaskAlone || queries == 0 || (mode == kMaskInBand && queries == 1)) return false;
  const std::int64_t diagonal = mode >= kCausalFromEnd && mode != kFirstIsBand ? keys - queries : 0;
  if (mode != kMaskInBand && mode != kBandFromEnd) return diagonal + 1 < keys;
  return window.after < std::min(kCustomaryNoLimit, keys - 1 - diagonal) ||
         window.before < std::min(kCustomaryNoLimit, queries - 1 + diagonal);
}

bool shows_beyond_band(const Sequence& sequence, std::int64_t heads) {
  const Rows<const std::uint8_t>& mask = sequence.mask;
  const auto column = [&](std::int64_t j) { return smaller(larger(j, 0), sequence.keys); };
  for (std::int64_t head = 0; head < (mask.head_stride == 0 ? 1 : heads); ++head) {
    for (std::int64_t i = 0; i < sequence.queries; ++i) {
      const std::uint8_t* const row = mask.data + head * mask.head_stride + i * mask.token_stride;
      const std::int64_t end = column(i + sequence.band_end);
      if (std::memchr(row, 0, column(i + sequence.band_begin)) != nullptr ||
          std::memchr(row + end, 0, sequence.keys - end) != nullptr) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

void check_window(const Call& call, Window window) {
  call.require(bounded(window.before) + bounded(window.after) >= 0,
               "the limits on previous and next tokens must leave a band between them, but got ",
               window.before, " and ", window.after);
}

Band band_of(std::int64_t mode, Window window, const Item& item) {
  if (mode == kMaskAlone) return {};
  const bool from_end = mode == kCausalFromEnd || mode == kBandFromEnd;
  const std::int64_t diagonal = from_end ? item.keys.count - item.queries.count : 0;
  if (mode == kCausalFromStart || mode == kCausalFromEnd) return {.end = diagonal + 1};
  const std::int64_t begin = diagonal - bounded(window.before);
  const std::int64_t end = diagonal + bounded(window.after) + 1;
  return {begin <= -item.queries.count ? -kUnbounded : bounded(begin),
          end >= item.keys.count ? kUnbounded : bounded(end)};
}

bool is_fixed_triangle(const Tensor& mask) {
  const auto scan = [&] {
    return mask.element_size() == 1 ? has_fixed_pattern<std::uint8_t, 0xff>(mask)
                                    : has_fixed_pattern<std::uint16_t, 0x7fff>(mask);
  };
  const std::shared_ptr<const bool> known = packed_copy<bool>(mask, kPatternKind, scan);
  return known != nullptr ? *known : scan();
}

void check_compressed_mask(const Call& call, const Tensor& mask, std::int64_t mode) {
  const std::int64_t side = kCompressedSide;
  const std::int64_t rows = mode == kCompressedPrefix ? side + side / 2 : side;
  call.require(mask.dim() >= 2 && mask.dim() <= 4 && may_hold(mask.sym_size(-2).sym_eq(rows)) &&
                   may_hold(mask.sym_size(-1).sym_eq(side)) &&
                   may_hold(mask.sym_numel().sym_eq(rows * side)),
               "sparse_mode ", mode, " needs the compressed atten_mask of shape [", rows, ", ",
               side, "], whatever the lengths, but got ", mask.sym_sizes());
  call.require(!call.has_values() || is_fixed_triangle(mask), "sparse_mode ", mode,
               " needs an atten_mask that is set above its diagonal and nowhere else, as ",
               "torch.ones(2048, 2048).triu(1) is, ",
               rows > side ? "and then in the right half of its last 1024 rows, " : "",
               "but got another pattern");
}

void report_ignored_band(const Call& call, const Problem& problem, std::int64_t mode, Window window,
                         std::string_view when) {
  const auto hides = [&](const Item& item) { return would_hide(mode, window, item); };
  if (std::ranges::none_of(problem.items, hides)) return;
  report_argument(call,
                  c10::str("the chip ignores sparse_mode and the token limits ", when,
                           ", so the keys that they would hide are seen"),
                  "Hide those keys with an atten_mask.");
}

void report_mask_beyond_band(const Call& call, const Problem& problem) {
  if (!call.has_values() || !finds_hazards()) return;
  for (std::int64_t index = 0; index < std::ssize(problem.items); ++index) {
    const Item& item = problem.items[index];
    if (item.keys.count == 0 || (item.band.begin == -kUnbounded && item.band.end == kUnbounded) ||
        !shows_beyond_band(problem.sequence(index), problem.attention.heads)) {
      continue;
    }
    return report_argument(call,
                           "atten_mask shows keys beyond the limits on previous and next tokens, "
                           "and which of those a chip sees depends on its blocks",
                           "Widen the limits, or hide those keys in atten_mask too.");
  }
}

}  // namespace foothill::npu::attention
