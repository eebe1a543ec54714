// Quantised products that are summed: over their batch, or onto an accumulator.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/matmul_arguments.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::quant_matmul_sum_ops {
namespace {

Results reduce_sum(const Call& call) {
  const Tensor x1 = call.tensor("x1", {at::kChar}, 3), x2 = call.tensor("x2", {at::kChar}, 3);
  const c10::SymInt n = x2.sym_size(2);
  call.check_shape("x2", x2, {{x1.sym_size(0), x1.sym_size(2), n}});
  for (const char* name : {"x1", "x2", "x1_scale", "x2_scale"})
    call.check_not_empty(name, call.needed(name));
  const Tensor by_row = call.shaped("x1_scale", {at::kFloat}, {x1.sym_sizes().slice(0, 2)});
  const Tensor by_column = call.shaped("x2_scale", {at::kBFloat16}, {{n}});
  check_nz(call, "x2");
  // An int32 result takes no notice of its scale.
  const Results sums =
      invoke("npu_quant_matmul", {x1, x2, by_column}, {{"output_dtype", at::kInt}});
  return {sums[0].toTensor().mul(by_row.unsqueeze(2)).sum(0).mul_(by_column).to(at::kBFloat16)};
}

/// What is added to `self`.
Tensor addend(const Call& call) {
  const Tensor x1 = call.tensor("x1", {}, 2), x2 = call.tensor("x2", {}, 2);
  const bool hifloat8 = float8_code_of_x1(call) == Code::kHiFloat8;
  const auto scale = [&](const char* name) {
    call.needed(name);
    return hifloat8 ? call.shaped(name, {at::kFloat}, {{1}}) : call.tensor(name, {}, 3);
  };
  call.shaped("self", {at::kFloat}, {{x1.sym_size(0), x2.sym_size(1)}});
  const Results product = invoke("npu_quant_matmul", {x1, x2, scale("x2_scale")},
                                 {{"pertoken_scale", scale("x1_scale")},
                                  {"output_dtype", at::kFloat},
                                  {"x1_dtype", call["x1_dtype"]},
                                  {"x2_dtype", call["x2_dtype"]},
                                  {"pertoken_scale_dtype", call["x1_scale_dtype"]},
                                  {"scale_dtype", call["x2_scale_dtype"]},
                                  {"group_sizes", call["group_sizes"]}});
  return product[0].toTensor();
}

Results add(const Call& call) { return {addend(call).add_(call.tensor("self"))}; }

Results add_in_place(const Call& call) {
  call.tensor("self").add_(addend(call));
  return {};
}

const std::string kAddend =
    "Tensor x1, Tensor x2, Tensor x2_scale, *, Tensor? x1_scale=None, int[]? group_sizes=None, "
    "int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None";
constexpr const char* kAddNotes =
    "It takes MX float8, or HiFloat8 with one scale for each operand. `x1` is `(m, k)`: upstream's "
    "document says `(k, m)`, but its examples pass the transposed view.";

const Operators kOperators{
    {.schema = "npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None, "
               "Tensor? x2_scale=None) -> Tensor",
     .run = reduce_sum,
     .notes = "It sums a batch of scaled int8 products. `x2` must be in the NZ format."},
    {.schema = "npu_add_quant_matmul(Tensor self, " + kAddend + ") -> Tensor",
     .run = add,
     .chips = Chips::kOnly950,
     .tuned = true,
     .notes = kAddNotes},
    {.schema = "npu_add_quant_matmul_(Tensor(a!) self, " + kAddend + ") -> Tensor(a!)",
     .run = add_in_place,
     .chips = Chips::kOnly950,
     .tuned = true,
     .notes = kAddNotes},
};

}  // namespace
}  // namespace foothill::npu::quant_matmul_sum_ops
