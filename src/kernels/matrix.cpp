#include "foothill/matrix.h"

namespace foothill {

std::string_view name(DType dtype) {
  switch (dtype) {
    case DType::kInt4:
      return "int4";
    case DType::kInt8:
      return "int8";
    case DType::kInt32:
      return "int32";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
  }
  return "unknown";
}

}  // namespace foothill
