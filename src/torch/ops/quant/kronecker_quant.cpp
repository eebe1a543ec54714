// FlatQuant: each matrix is multiplied by a Kronecker product, and quantised to four bits.

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::kronecker_quant_ops {
namespace {

Results kronecker_quant(const Call& call) {
  using enum Code;
  const Tensor x = nonempty(call, "x", kHalves, 3, 3);
  const c10::SymInt m = x.sym_size(1), n = x.sym_size(2);
  const Tensor left = call.shaped("kronecker_p1", {x.scalar_type()}, {{m, m}});
  const Tensor right = call.shaped("kronecker_p2", {x.scalar_type()}, {{n, n}});
  const double clip = call.given("clip_ratio") ? call.real("clip_ratio") : 1;
  call.require(clip > 0 && clip <= 1, "clip_ratio must be above 0 and at most 1, but got ", clip);
  call.implemented(!call.given("dst_type_max") || call.real("dst_type_max") == 0, "dst_type_max");
  // An int32 holds eight int4 codes.
  const bool float4 = code_argument(call, "dst_dtype", {kInt32, kInt4, kE2M1}) == kE2M1;
  call.require(n % (float4 ? 2 : 8) == 0, "the last dimension of x must be a multiple of ",
               float4 ? 2 : 8, ", but got shape ", x.sym_sizes());
  call.implemented(!float4 || clip == 1, "clip_ratio with float4");

  const Tensor y = left.matmul(x.matmul(right)).flatten(1);
  if (float4) return invoke("npu_dynamic_mx_quant", {y});
  const auto [codes, scale] =
      encoded_by_row(call, y, kInt4, static_cast<float>(traits(kInt4).largest * clip));
  return {codes.unflatten_symint(1, {m, n / 8}), scale};
}

const Operators kOperators{
    {.schema = "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, "
               "float? clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) "
               "-> (Tensor out, Tensor quant_scale)",
     .run = kronecker_quant,
     .limits = "a `dst_type_max` other than 0; `clip_ratio` with float4",
     .notes =
         "It quantises `t = p1 @ x @ p2`, in the dtype of `x`, to MX or to int4. The int4 scale "
         "`max abs(t) / (7 * clip_ratio)` rests on one reference, in tests that upstream skips."},
};

}  // namespace
}  // namespace foothill::npu::kronecker_quant_ops
