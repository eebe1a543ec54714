#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/table.h"
#include "kernels/views.h"
#include "support/integers.h"
#include "support/memory.h"

namespace foothill {

/// A vector of an epilogue as T, dense, and padded as packed columns are.
template <class T>
class DenseVector {
 public:
  DenseVector(const KernelTable& table, const Vector& vector, std::int64_t count)
      : data_(static_cast<const T*>(vector.data)),
        copy_(!vector ||
                      (vector.dtype == kType && vector.stride == 1 && count % kColumnPadding == 0)
                  ? 0
                  : round_up(count, kColumnPadding) * kWordBytes) {
    T* copy = copy_.data<T>();
    if (copy == nullptr) return;
    gather(table, vector, count, kType, copy);
    std::fill(copy + count, copy + round_up(count, kColumnPadding), T{});
    data_ = copy;
  }

  const T* data() const { return data_; }

 private:
  static constexpr DType kType = std::is_integral_v<T> ? DType::kInt32 : DType::kFloat32;
  const T* data_;
  Scratch copy_;
};

/// An Output, with the copies that its arrays may need.
class PreparedOutput {
 public:
  PreparedOutput(const KernelTable& table, bool integer_sums, const MutableMatrix& out,
                 const Epilogue& epilogue)
      : integer_bias_(table, epilogue.integer_bias, out.columns),
        column_scale_(table, epilogue.column_scale, out.columns),
        row_scale_(table, epilogue.row_scale, out.rows),
        bias_(table, epilogue.bias, out.columns),
        output_{.finish = table.gemm.choose_finish(integer_sums, out.dtype),
                .matrix = {out.data, out.dtype, out.rows, out.columns, out.row_stride},
                .integer_bias = integer_bias_.data(),
                .column_scale = column_scale_.data(),
                .row_scale = row_scale_.data(),
                .bias = bias_.data(),
                .activation = epilogue.activation,
                .addend = epilogue.addend,
                .addend_scale = epilogue.addend_scale} {}

  const Output& get() const { return output_; }

 private:
  DenseVector<std::int32_t> integer_bias_;
  DenseVector<float> column_scale_;
  DenseVector<float> row_scale_;
  DenseVector<float> bias_;
  Output output_;
};

}  // namespace foothill
