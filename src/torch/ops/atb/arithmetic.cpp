// The operators of the ATB library that neither attend nor touch a cache.

#include "torch/ops/core/atb_outputs.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/float32_matmul.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::atb_arithmetic {
namespace {

Results matmul_add_fp32(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 2, 3);
  const Tensor weight = call.tensor("weight", {x.scalar_type()}, x.dim());
  const c10::SymInt columns = weight.sym_size(-1);
  call.check_shape("weight", weight, {replace_last(x, 1, {columns})});
  const Tensor sums =
      call.shaped("C", {at::kFloat}, {replace_last(x, 2, {x.sym_size(-1), columns})});
  check_atb_output(call, "C");
  if (call.has_values()) sums.add_(float32_matmul(x.mT(), weight));
  return {};
}

Results quantize_per_tensor(const Call& call) {
  for (const char* name : {"x", "scale", "zero_point", "y"}) {
    const std::int64_t rank = call.given(name) ? call[name].toTensor().dim() : 0;
    call.require(rank <= 8, name, ": an ATB tensor supports at most 8 dimensions, but got ", rank);
  }
  const Tensor x = call.tensor("x", kHalves);
  const Tensor scale = call.tensor("scale", {x.scalar_type()});
  const Tensor zero = call.tensor("zero_point", {at::kChar});
  const Tensor y = call.shaped("y", {at::kChar}, {x.sym_sizes()});
  check_atb_output(call, "y");
  const auto broadcast = [&](const char* name, const Tensor& factor) {
    if (factor.sym_numel() == 1) return factor.reshape({}).to(at::kFloat);
    const std::int64_t extra = x.dim() - factor.dim();
    call.require(extra >= 0 && factor.sym_sizes() == x.sym_sizes().slice(extra), name,
                 " must hold one value or have the last dimensions of x, ", x.sym_sizes(),
                 ", but got shape ", factor.sym_sizes());
    return factor.to(at::kFloat);
  };
  const Tensor codes = x.to(at::kFloat).div_(broadcast("scale", scale)).round_();
  if (zero.sym_numel() != 0) codes.add_(broadcast("zero_point", zero));
  y.copy_(to_int8(codes));
  return {};
}

Results group_topk(const Call& call) {
  const Tensor scores = call.tensor("self", kHalves, 2);
  const std::int64_t experts = scores.sym_size(1).guard_int(__FILE__, __LINE__);
  const std::int64_t groups = call.integer("group_num", 1);
  call.require(experts >= 1 && experts <= 1024 && experts % groups == 0,
               "self must have 1 to 1024 columns, a multiple of group_num, ", groups, ", but got ",
               experts);
  const std::int64_t kept = call.integer("k", 1, groups);
  const std::int64_t summed = call.integer("n", 1, experts / groups);
  check_atb_output(call, "self");
  if (!call.has_values()) return {};
  const Tensor grouped = scores.unflatten(1, {groups, experts / groups});
  const Tensor group_scores = std::get<0>(grouped.to(at::kFloat).topk(summed)).sum(-1);
  const Tensor order = std::get<1>(group_scores.sort(/*stable=*/true, -1, /*descending=*/true));
  grouped.scatter_(1, order.slice(1, kept).unsqueeze(2).expand({-1, -1, grouped.size(2)}), 0);
  return {};
}

const Operators kOperators{
    {.schema = "atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
     .run = matmul_add_fp32,
     .tuned = true},
    {.schema = "atb::_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, "
               "Tensor(a!) y) -> ()",
     .run = quantize_per_tensor},
    {.schema = "atb::_npu_group_topk(Tensor(a!) self, int k=0, int group_num=1, int n=1) -> ()",
     .run = group_topk,
     .notes = "It keeps the `k` groups whose best `n` scores have the largest sum, and zeroes the "
              "rest (inferred from vllm-ascend). Unlike upstream's, its schema marks the write."},
};

}  // namespace
}  // namespace foothill::npu::atb_arithmetic
