#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "foothill/context.h"
#include "foothill/matrix.h"

namespace foothill {

enum class Activation : std::uint8_t { kNone, kGeluErf, kGeluTanh };

/// What happens to a sum on its way to the output, in float32:
/// `activation((sum + integer_bias) * column_scale * row_scale + bias + addend * addend_scale)`.
/// Every part is optional.
struct Epilogue {
  Vector integer_bias = {};  ///< int32, for each column. Only for integer operands.
  Vector column_scale = {};
  Vector row_scale = {};
  Vector bias = {};  ///< For each column.
  Activation activation = Activation::kNone;
  /// Of the output's shape and float type, with unit column stride. It may be the output itself.
  Matrix addend = {};
  float addend_scale = 1;
};

/// The deepest integer product whose sums always fit 32 bits.
inline constexpr std::int64_t kMaxIntegerDepth = 131071;

/// A copy of an int8 or float right operand in the order that one tier's microkernels read it. The
/// layout is private and may change, so store the matrix itself. Copies share their memory.
class PackedMatrix {
 public:
  explicit PackedMatrix(const Matrix& matrix, const Context& context = {});

 private:
  friend void matmul(const Matrix& left, const PackedMatrix& right, const MutableMatrix& out,
                     const Epilogue& epilogue, const Context& context);

  std::shared_ptr<std::byte> panels_;
  std::int64_t panel_stride_ = 0;
  Matrix shape_;
  Isa isa_;
};

/// `out = epilogue(left @ right)`.
///
/// The operands are int8 or int4 in any mix, summed exactly, or else share a float type and are
/// summed in float32. `out` has unit column stride and overlaps no input. It has a float type, or
/// is int8 (rounded to even and saturated), or for integer operands is int32: then the epilogue
/// may hold only integer_bias, which wraps around.
void matmul(const Matrix& left, const Matrix& right, const MutableMatrix& out,
            const Epilogue& epilogue = {}, const Context& context = {});

void matmul(const Matrix& left, const PackedMatrix& right, const MutableMatrix& out,
            const Epilogue& epilogue = {}, const Context& context = {});

}  // namespace foothill
