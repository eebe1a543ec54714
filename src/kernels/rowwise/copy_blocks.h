// Copies between listed places of two strided arrays: how rows enter and leave a cache.

#pragma once

#include <cstdint>
#include <span>

#include "foothill/context.h"

namespace foothill {

/// One dimension of a block. Strides count elements, and an input's may be 0.
struct BlockAxis {
  std::int64_t size;
  std::int64_t to_stride;
  std::int64_t from_stride;
};

/// Where a block starts in the output and in the input, in elements.
struct BlockCopy {
  std::int64_t to;
  std::int64_t from;
};

/// Of copies with one `to`, the last stays. Others may overlap only if the context has one thread,
/// and the input must be apart from them all.
void copy_blocks(const void* in, void* out, std::int64_t element_bytes,
                 std::span<const BlockAxis> block, std::span<const BlockCopy> copies,
                 const Context& context);

}  // namespace foothill
