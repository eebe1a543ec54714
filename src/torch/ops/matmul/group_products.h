// Products of different sizes, such as those of experts, shared among threads.

#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "foothill/matmul.h"

namespace foothill::npu {

struct GroupProduct {
  Matrix left, right;
  const PackedMatrix* packed;  ///< A kept copy of `right`, if there is one.
  MutableMatrix out;
  Matrix next_right = {};  ///< What its thread will likely read next.

  /// `target` has the shape of `out`.
  void multiply(const MutableMatrix& target, const Epilogue& epilogue,
                const Context& context) const;
};

/// Sets each product's next_right, and calls `job(index, context)` for it.
void for_each_group(std::span<GroupProduct> products, const Context& context,
                    c10::function_ref<void(std::int64_t, const Context&)> job);

}  // namespace foothill::npu
