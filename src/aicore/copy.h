// Moving data: between memories, and one element at a time.

#pragma once

#include <cstdint>
#include <optional>

#include "aicore/core.h"

namespace foothill::aicore {

/// `count` bursts of one length. A gap lies between the end of one and the start of the next.
struct Bursts {
  std::int64_t count;
  std::int64_t length;
  std::int64_t source_gap;
  std::int64_t destination_gap;
};

/// Elements added on each side of a burst. Without a value they are undefined.
struct Padding {
  std::int64_t left = 0;
  std::int64_t right = 0;
  std::optional<Scalar> value;
};

/// Copies the whole 32-byte blocks among `count` elements.
void copy_elements(Core& core, const Tensor& dst, const Tensor& src, std::int64_t count);

/// Lengths and gaps count 32-byte blocks.
void copy_bursts(Core& core, const Tensor& dst, const Tensor& src, const Bursts& bursts);

/// Lengths count bytes, as do gaps in global memory. On the chip a burst fills whole blocks, and
/// gaps count blocks.
void copy_padded(Core& core, const Tensor& dst, const Tensor& src, const Bursts& bursts,
                 const std::optional<Padding>& padding);

Scalar get_value(Core& core, const Tensor& tensor, std::int64_t index);
void set_value(Core& core, const Tensor& tensor, std::int64_t index, Scalar value);

}  // namespace foothill::aicore
