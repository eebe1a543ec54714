// The signs of a tensor, eight to a byte.

#include "torch/ops/core/bits.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::sign_bits_ops {
namespace {

Results sign_bits_pack(const Call& call) {
  const Tensor bytes = pack_bits(call.tensor("self", {at::kFloat, at::kHalf}, 1).ge(0));
  const std::int64_t rows = call.integer("size", 1);
  call.require(bytes.sym_numel() % rows == 0, "size must divide the ", bytes.sym_numel(),
               " packed bytes, but got ", rows);
  return {bytes.view_symint({rows, bytes.sym_numel() / rows})};
}

Results sign_bits_unpack(const Call& call) {
  const Tensor bytes = call.tensor("input", {at::kByte}, 1);
  const c10::SymInt count = bytes.sym_numel() * 8;
  const std::int64_t rows = call.integer("size", 1);
  call.require(count % rows == 0, "size must divide the ", count, " bits, but got ", rows);
  const auto dtype = checked_dtype(call, "dtype", call.integer("dtype"), {at::kFloat, at::kHalf});
  return {unpack_bits(bytes, count).view_symint({rows, count / rows}).to(dtype).mul(2).sub(1)};
}

const Operators kOperators{
    {.schema = "npu_sign_bits_pack(Tensor self, int size) -> Tensor", .run = sign_bits_pack},
    {.schema = "npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor",
     .run = sign_bits_unpack},
};

}  // namespace
}  // namespace foothill::npu::sign_bits_ops
