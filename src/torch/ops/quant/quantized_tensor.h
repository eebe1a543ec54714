// Tensors of codes, and the integers with which upstream's operators name their types.

#pragma once

#include "kernels/quantize/codes.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/shapes.h"

namespace foothill::npu {

/// What a dtype argument names.
struct ElementType {
  std::string_view name;
  c10::ScalarType carrier;  ///< The dtype of a tensor that holds it.
  std::optional<Code> code;
};

/// Reads PyTorch's number for a dtype, or 256 plus the ACL code. Nothing for any other integer.
std::optional<ElementType> element_type(std::int64_t dtype);
ElementType element_type(c10::ScalarType dtype);
ElementType element_type(Code code);

/// The code that a dtype argument names, which must be `allowed` and exist on this chip.
Code checked_code(const Call& call, const char* argument, std::int64_t dtype,
                  std::initializer_list<Code> allowed);

/// The dtype that an argument names, which must be `allowed`.
c10::ScalarType checked_dtype(const Call& call, const char* argument, std::int64_t dtype,
                              Dtypes allowed);
/// The same for the argument `name`, or `usual` for None.
c10::ScalarType dtype_or(const Call& call, const char* name, c10::ScalarType usual, Dtypes allowed);

/// As call.tensor(), for a tensor that must have elements.
Tensor nonempty(const Call& call, Name name, Dtypes dtypes, std::int64_t min_rank = 1,
                std::int64_t max_rank = kMaxRank);

/// What the largest magnitude is scaled to: the code's largest value, or for HiFloat8 the call's
/// `dst_type_max` if that is not 0.
float checked_largest(const Call& call, Code code);

/// An uninitialised tensor for the codes of `x`. Along the last dimension, which must divide, int4
/// codes are eight to an int32 and four-bit floats two to a uint8.
Tensor new_codes(const Call& call, const Tensor& x, Code code);

/// Rounds to even and saturates. NaN becomes 0.
Tensor to_int8(const Tensor& x);

/// The elements of a tensor of any float or integer code, in their logical order. None for an
/// undefined tensor.
std::vector<float> floats_of(const Tensor& tensor);

inline c10::SymInt count_blocks(const c10::SymInt& length, std::int64_t block) {
  return (length + (block - 1)) / block;
}

/// The elements that share an MX scale.
inline constexpr std::int64_t kMxBlock = 32;

/// The shape of the MX scales for blocks along `axis`: that dimension counts pairs of blocks, and a
/// new last one the two of a pair.
c10::SymDimVector mx_scale_shape(c10::SymIntArrayRef shape, std::int64_t axis,
                                 std::int64_t block = kMxBlock);

/// Such scales as float8_e8m0fnu, with one block after another along `axis`, which is not negative.
Tensor unpaired_scales(const Tensor& scales, std::int64_t axis);

}  // namespace foothill::npu
