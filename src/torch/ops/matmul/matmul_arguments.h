// Readers and checks that the matmul operators share.

#pragma once

#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu {

/// These two throw unless the arguments are all None, or all given. `when` ends the sentence.
void require_none(const Call& call, std::initializer_list<const char*> names, const char* when);
void require_given(const Call& call, std::initializer_list<const char*> names, const char* when);

/// An argument to pass on to another operator. None if the schema lacks it.
c10::IValue value_or_none(const Call& call, Name name);

/// Which 8-bit floats x1 holds, which x1_dtype may say.
Code float8_code_of_x1(const Call& call);

/// Whether this is the transposed view of a dense tensor, by upstream's test.
bool is_transposed(const Tensor& tensor);

/// The chip limits the dimension that is last in memory.
void check_last_dimension(const Call& call, const char* name, const Tensor& tensor,
                          bool transposed);

/// The broadcast batch of two operands, then `rows` and `columns`.
c10::SymDimVector product_shape(const Call& call, const Tensor& x1, const Tensor& x2,
                                const c10::SymInt& rows, const c10::SymInt& columns);

}  // namespace foothill::npu
