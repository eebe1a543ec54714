// A float product with so few columns that most of a tile would be padding. Its transpose has few
// rows, for which there are kernels.

#pragma once

#include "foothill/context.h"
#include "kernels/gemm/product.h"

namespace foothill {

bool has_few_columns(const GemmFamily& family, const Product& product);

void run_transposed(const GemmTable& table, const Product& product, const Context& context);

}  // namespace foothill
