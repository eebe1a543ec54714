// How a chip allocates the results of PyTorch's own operators. A name, such as "add", stands for
// every overload.

#pragma once

#include <string_view>

namespace foothill {

/// Whether new results are row-major, whatever the strides of the arguments.
bool has_row_major_results(std::string_view name);

/// Whether integer arguments give float32, where PyTorch gives its default dtype.
bool gives_float32_for_integers(std::string_view name);

}  // namespace foothill
