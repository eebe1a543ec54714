// Which microkernel a product takes, and how it is cut up.

#pragma once

#include "foothill/context.h"
#include "kernels/gemm/product.h"

namespace foothill {

const Microkernel& choose_kernel(const GemmFamily& family, const Product& product);

/// The sizes of a block. A task is one block of the output, through the whole depth.
struct Plan {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  int threads;
  bool copies_right;
  bool keeps_sums;           ///< A whole block's sums are held, and not just one row of tiles.
  bool fetches_right;        ///< The next block of the right operand is fetched during this one.
  bool shares_left = false;  ///< The threads pack one left operand together.
  /// The left operand is packed anew for each block, and not kept through the whole depth.
  bool streams_left = false;
};

/// Where block `index` starts, when `columns` are cut as evenly as whole tiles allow.
std::int64_t first_column(const Microkernel& kernel, const Plan& plan, std::int64_t columns,
                          std::int64_t index);

/// `l2_bytes` is the cache of one core.
Plan make_plan(const Microkernel& kernel, const Product& product, const Context& context,
               std::int64_t l2_bytes);

}  // namespace foothill
