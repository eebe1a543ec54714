#pragma once

#include "foothill/matmul.h"

namespace foothill {

/// matmul(), as one of a series: meanwhile it may start to fetch the right operand that comes next.
/// That is only a hint, and is never read.
void matmul_before(const Matrix& next_right, const Matrix& left, const Matrix& right,
                   const MutableMatrix& out, const Epilogue& epilogue, const Context& context);

}  // namespace foothill
