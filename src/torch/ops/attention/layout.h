// A layout is spelled with one letter for each axis of a tensor:
//
//   B  batch        S  tokens                    D  the elements of a row
//   N  heads        T  the tokens of all items   H  the rows of all heads, side by side
//   P  pages        C  pieces of a row, each D long
//
// An int32 tensor holds eight int4 elements in each word of its last axis.

#pragma once

#include "kernels/attention/attention.h"
#include "torch/ops/core/call.h"
#include "torch/torch_version.h"

namespace foothill::npu::attention {

/// False only if a condition on sizes surely fails. It adds no guard, so that one graph serves
/// every length, and the call checks again when the graph runs.
inline bool may_hold(const c10::SymBool& condition) {
  return !npu::statically_known_true(condition.sym_not());
}

struct Extents {
  c10::SymInt batch = 1;  ///< Or pages.
  std::int64_t heads = 1;
  c10::SymInt tokens = 1;
  std::int64_t width = 1;
};

/// Checks a tensor's rank, and that it has `heads` heads.
Extents extents_of(const Call& call, const char* name, const Tensor& tensor,
                   std::string_view layout, std::int64_t heads);

c10::SymDimVector sizes_of(const Extents& extents, std::string_view layout);

/// The rows of a tensor, by batch item, head and token. An axis that the layout lacks, or of size
/// 1, is broadcast. Rows are single values unless the layout ends in D or H; it has no C.
class Grid {
 public:
  Grid() = default;
  /// Copies the tensor only if its rows are not dense. `heads` divides an H axis.
  Grid(const Tensor& tensor, std::string_view layout, std::int64_t heads = 1);

  /// Of a matrix whose diagonals are constant, the lower triangle, read from its last row.
  Grid from_last_row() const;

  /// The rows of an item, from a token and a column on.
  template <class T>
  Rows<T> rows(std::int64_t item, std::int64_t token = 0, std::int64_t column = 0) const {
    if (data_ == nullptr) return {};
    const std::int64_t first = item * batch_stride_ + token * token_stride_ + column;
    return {reinterpret_cast<T*>(data_ + first * bits_ / 8), head_stride_, token_stride_,
            page_stride_};
  }

 private:
  Tensor tensor_;
  std::byte* data_ = nullptr;
  std::int64_t bits_ = 0;
  std::int64_t batch_stride_ = 0;
  std::int64_t head_stride_ = 0;
  std::int64_t token_stride_ = 0;
  std::int64_t page_stride_ = 0;
};

}  // namespace foothill::npu::attention
