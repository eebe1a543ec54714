#include "torch/ops/matmul/matrix_stack.h"

#include <c10/util/accumulate.h>

#include "kernels/gemm/series.h"
#include "support/parallel.h"
#include "torch/device/memory/packed_copy.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {
namespace matrix_stack {
namespace {

constexpr std::int64_t kNibblesPerWord = 8;

bool is_dense_along(const Tensor& tensor, std::int64_t dim) {
  return tensor.stride(dim) == 1 || tensor.size(dim) == 1;
}

Tensor readable(const Tensor& tensor, Packing packing) {
  if (packing == Packing::kSecondLastAxis) {
    return is_dense_along(tensor, -2) ? tensor : tensor.mT().contiguous().mT();
  }
  const bool usable =
      is_dense_along(tensor, -1) || (packing == Packing::kNone && is_dense_along(tensor, -2));
  return usable ? tensor : tensor.contiguous();
}

/// Where a flat position of `batch` lies in a tensor that broadcasts to it, given its `strides`.
std::int64_t offset_in(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::IntArrayRef batch,
                       std::int64_t position) {
  std::int64_t offset = 0;
  for (std::size_t back = 1; back <= sizes.size(); ++back) {
    const std::int64_t extent = batch[batch.size() - back];
    if (sizes[sizes.size() - back] != 1) offset += position % extent * strides[sizes.size() - back];
    position /= extent;
  }
  return offset;
}

/// What a tensor that broadcasts to a batch adds to the matrix `target`, at a flat position.
Matrix addend_at(const Tensor& addend, c10::IntArrayRef batch, std::int64_t position,
                 const MutableMatrix& target) {
  const bool has_rows = addend.dim() > 1 && addend.size(-2) > 1;
  Matrix matrix{addend.const_data_ptr(), kernel_dtype(addend.scalar_type()), target.rows,
                target.columns, has_rows ? addend.stride(-2) : 0};
  if (addend.dim() > 2) {
    matrix.data = matrix.at(0, offset_in(batch_of(addend), addend.strides(), batch, position));
  }
  return matrix;
}

}  // namespace
}  // namespace matrix_stack

std::shared_ptr<const PackedStack> packed_weights(const MatrixStack& right, const Tensor& out,
                                                  const Context& context) {
  // Packed floats may be twice as wide, and a few rows are as fast as memory without them.
  constexpr std::int64_t kFewRows = 4;
  const Tensor& tensor = right.tensor();
  const bool pays = tensor.is_floating_point()
                        ? out.numel() / out.size(-1) > kFewRows * right.count()
                        : tensor.scalar_type() == at::kChar;
  if (!pays || !is_packed_once(tensor)) return nullptr;
  return packed_copy<PackedStack>(tensor, static_cast<std::int64_t>(context.isa), [&] {
    PackedStack stack;
    stack.reserve(right.count());
    for (std::int64_t i = 0; i < right.count(); ++i) {
      stack.emplace_back(right.at(batch_of(tensor), i), context);
    }
    return stack;
  });
}

MatrixStack::MatrixStack(const Tensor& tensor, Packing packing)
    : tensor_(matrix_stack::readable(tensor, packing)),
      first_{tensor_.const_data_ptr(), kernel_dtype(tensor.scalar_type()),
             tensor_.size(-2),         tensor_.size(-1),
             tensor_.stride(-2),       tensor_.stride(-1)} {
  if (tensor.scalar_type() == at::kQUInt4x2) {
    // PyTorch counts these elements in nibbles, but its offsets in bytes.
    first_.data = static_cast<const std::byte*>(first_.data) - tensor_.storage_offset() / 2;
  }
  if (packing == Packing::kNone) return;
  values_per_element_ = matrix_stack::kNibblesPerWord;
  const bool last = packing == Packing::kLastAxis;
  const Matrix words = last ? first_ : first_.transposed();
  const Matrix nibbles{words.data, DType::kInt4, words.rows,
                       words.columns * matrix_stack::kNibblesPerWord,
                       words.row_stride * matrix_stack::kNibblesPerWord};
  first_ = last ? nibbles : nibbles.transposed();
}

std::int64_t MatrixStack::count() const { return c10::multiply_integers(batch_of(tensor_)); }

Matrix MatrixStack::at(c10::IntArrayRef batch, std::int64_t position) const {
  const std::int64_t offset =
      matrix_stack::offset_in(batch_of(tensor_), tensor_.strides(), batch, position);
  Matrix matrix = first_;
  matrix.data = first_.at(0, 0) + bytes(first_.dtype, offset * values_per_element_);
  return matrix;
}

std::int64_t MatrixStack::own_position(c10::IntArrayRef batch, std::int64_t position) const {
  const c10::IntArrayRef sizes = batch_of(tensor_);
  c10::DimVector strides(sizes.size(), 1);
  for (std::size_t i = sizes.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return matrix_stack::offset_in(sizes, strides, batch, position);
}

std::optional<Matrix> MatrixStack::as_one() const {
  if (first_.column_stride != 1 || first_.rows != tensor_.size(-2)) return std::nullopt;
  Matrix all = first_;
  for (std::int64_t dim = tensor_.dim() - 3; dim >= 0; --dim) {
    if (tensor_.size(dim) == 1) continue;
    const std::int64_t stride = tensor_.stride(dim) * values_per_element_;
    if (all.rows == 1) all.row_stride = stride;
    if (stride != all.rows * all.row_stride) return std::nullopt;
    all.rows *= tensor_.size(dim);
  }
  return all;
}

void for_each_product(const Tensor& out, std::int64_t rows, double cycles,
                      c10::function_ref<ProductJob> job) {
  const MutableMatrix all = mutable_rows_of(out, out.size(-1));
  for_each_job(kernel_context(), all.rows / rows, cycles,
               [&](std::int64_t i, const Context& where) {
                 job(i, all.block(i * rows, 0, rows, all.columns), where);
               });
}

void multiply_stacks(const MatrixStack& left, const MatrixStack& right, const Tensor& out,
                     Epilogue epilogue, const Tensor& bias, const Tensor& addend) {
  if (out.numel() == 0) return;
  const auto bias_slot =
      bias.defined() && bias.scalar_type() == at::kInt ? &Epilogue::integer_bias : &Epilogue::bias;
  if (bias.defined()) epilogue.*bias_slot = vector_of(bias);
  const std::int64_t bias_stride = batch_stride_of(bias);
  const Context context = kernel_context();
  const auto packed = packed_weights(right, out, context);
  const c10::IntArrayRef batch = batch_of(out);
  const std::int64_t count = c10::multiply_integers(batch);
  const MutableMatrix first_out{output_data(out), kernel_dtype(out.scalar_type()), out.size(-2),
                                out.size(-1), out.stride(-2)};
  const auto multiply = [&](const Matrix& rows, std::int64_t position, const MutableMatrix& target,
                            Epilogue finish, const Context& where) {
    if (addend.defined()) finish.addend = matrix_stack::addend_at(addend, batch, position, target);
    if (packed) {
      matmul(rows, (*packed)[right.own_position(batch, position)], target, finish, where);
    } else {
      const bool changes = position + 1 < count && right.count() > 1;
      const Matrix next = changes ? right.at(batch, position + 1) : Matrix{};
      matmul_before(next, rows, right.at(batch, position), target, finish, where);
    }
  };

  // One tall product reads the weights once, where a batch of short ones reads them each time.
  const bool shares_weights = count > 1 && right.count() == 1 && bias_stride == 0 &&
                              (!addend.defined() || addend.numel() == out.size(-1));
  if (const auto rows = shares_weights && out.is_contiguous() ? left.as_one() : std::nullopt) {
    std::vector<float> row_scales;
    if (epilogue.row_scale && epilogue.row_scale.stride != 0) {
      TORCH_INTERNAL_ASSERT(epilogue.row_scale.dtype == DType::kFloat32);
      row_scales.resize(rows->rows);
      const auto* scales = static_cast<const float*>(epilogue.row_scale.data);
      for (std::int64_t i = 0; i < rows->rows; ++i) {
        row_scales[i] = scales[i % first_out.rows * epilogue.row_scale.stride];
      }
      epilogue.row_scale = {row_scales.data()};
    }
    return multiply(*rows, 0, {first_out.data, first_out.dtype, rows->rows, first_out.columns},
                    epilogue, context);
  }

  const double elements = static_cast<double>(left.at(batch, 0).columns * first_out.columns);
  const double cycles = 500 + elements * static_cast<double>(first_out.rows + 8) / 64;
  for_each_job(context, count, cycles, [&](std::int64_t position, const Context& where) {
    MutableMatrix target = first_out;
    target.data =
        first_out.at(0, 0) +
        bytes(target.dtype, matrix_stack::offset_in(batch, out.strides(), batch, position));
    Epilogue finish = epilogue;
    finish.*bias_slot = advanced(epilogue.*bias_slot, position * bias_stride);
    multiply(left.at(batch, position), position, target, finish, where);
  });
}

}  // namespace foothill::npu
