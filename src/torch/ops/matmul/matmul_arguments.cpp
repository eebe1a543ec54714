#include "torch/ops/matmul/matmul_arguments.h"

namespace foothill::npu {

void require_none(const Call& call, std::initializer_list<const char*> names, const char* when) {
  for (const char* name : names) call.require(!call.given(name), name, " must be None ", when);
}

void require_given(const Call& call, std::initializer_list<const char*> names, const char* when) {
  for (const char* name : names) {
    call.require(call.given(name), name, " is needed ", when, ", but got None");
  }
}

c10::IValue value_or_none(const Call& call, Name name) {
  return call.has(name) ? call[name] : c10::IValue();
}

Code float8_code_of_x1(const Call& call) {
  const auto own = static_cast<int>(call.tensor("x1").scalar_type());
  return checked_code(call, "x1", call.integer_or("x1_dtype", own),
                      {Code::kE4M3, Code::kE5M2, Code::kHiFloat8});
}

bool is_transposed(const Tensor& tensor) {
  c10::SymInt stride = tensor.sym_size(-2);
  if (tensor.sym_stride(-2) != 1 || tensor.sym_stride(-1) != stride) return false;
  stride *= tensor.sym_size(-1);
  if (stride == 1) return false;
  for (std::int64_t dim = tensor.dim() - 3; dim >= 0; --dim) {
    if (tensor.sym_stride(dim) != stride) return false;
    stride *= tensor.sym_size(dim);
  }
  return true;
}

void check_last_dimension(const Call& call, const char* name, const Tensor& tensor,
                          bool transposed) {
  call.require(tensor.sym_size(transposed ? -2 : -1) <= kMaxLastDimension, "the last dimension of ",
               name, " must be at most ", kMaxLastDimension,
               transposed ? " before it is transposed" : "", ", but got shape ",
               tensor.sym_sizes());
}

c10::SymDimVector product_shape(const Call& call, const Tensor& x1, const Tensor& x2,
                                const c10::SymInt& rows, const c10::SymInt& columns) {
  const bool first_is_longer = x1.dim() > x2.dim();
  const c10::SymIntArrayRef shorter = (first_is_longer ? x2 : x1).sym_sizes();
  c10::SymDimVector shape((first_is_longer ? x1 : x2).sym_sizes());
  for (std::size_t i = 0; i + 2 < shorter.size(); ++i) {
    c10::SymInt& size = shape[i + shape.size() - shorter.size()];
    if (shorter[i] == 1) continue;
    call.require(size == 1 || size == shorter[i],
                 "the x1 shape and x2 shape not supported for broadcast, the short_dim is ",
                 shorter[i], " and the long_dim is ", size, ": got ", x1.sym_sizes(), " and ",
                 x2.sym_sizes());
    size = shorter[i];
  }
  shape[shape.size() - 2] = rows;
  shape.back() = columns;
  return shape;
}

}  // namespace foothill::npu
