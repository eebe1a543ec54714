// A feed-forward layer, perhaps of experts: two grouped GEMMs around an activation.

#include <numeric>

#include "kernels/rowwise/activation.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"

namespace foothill::npu::ffn_ops {
namespace {

/// The number of tokens of each expert. Empty without experts.
Integers read_expert_sizes(const Call& call, const c10::SymInt& tokens) {
  const bool ends = call.given("expert_tokens_index");
  call.require(!ends || !call.given("expert_tokens"),
               "expert_tokens and expert_tokens_index should not have the value simultaneously");
  Integers sizes = call.integers(ends ? "expert_tokens_index" : "expert_tokens", 0, kMaxInt32);
  call.require(sizes.size() <= 256, "there may be 256 experts, but got ", sizes.size());
  if (ends) {
    call.require(std::ranges::is_sorted(sizes),
                 "expert_tokens_index holds cumulative ends and must not decrease");
    std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  }
  const std::int64_t total = std::reduce(sizes.begin(), sizes.end());
  call.require(sizes.empty() || tokens == total, "the experts' tokens must add up to the ", tokens,
               " of x, but got ", total);
  return sizes;
}

/// For a gated activation, that of its gate.
ActivationKind activation_named(std::string_view name) {
  using enum ActivationKind;
  if (name == "fastgelu") return kFastGelu;
  if (name == "gelu" || name == "geglu") return kGeluErf;
  return name == "relu" || name == "reglu" ? kRelu : kSilu;
}

struct FeedForward {
  const Call& call;
  const Tensor x = call.tensor("x", {at::kHalf, at::kBFloat16, at::kChar}, 2, kMaxRank);
  const Tensor rows = x.flatten(0, -2);
  const Integers sizes = read_expert_sizes(call, rows.sym_size(0));
  const bool routed = !sizes.empty();
  const bool quantized = x.scalar_type() == at::kChar;
  const bool int8_weights = quantized || call.tensor("weight1").scalar_type() == at::kChar;
  const c10::ScalarType dtype =
      quantized ? dtype_or(call, "output_dtype", at::kHalf, kHalves) : x.scalar_type();

  /// Layer 1 or 2, whose number ends the names of its arguments.
  Tensor layer(char number, const Tensor& in, c10::ScalarType out,
               std::optional<ActivationKind> activation = {}) const {
    const std::string name = std::string("weight") + number;
    const int rank = routed ? 3 : 2;
    const Tensor weight =
        nonempty(call, name.c_str(), {int8_weights ? at::kChar : dtype}, rank, rank);
    GroupedGemm gemm{.call = call, .names = {name.c_str()}, .x = {in}, .weight = {weight}};
    gemm.activation = activation;
    if (routed) gemm.set_group_list(sizes, GroupListType::kSizes);
    gemm.check_operands();
    const auto factor = [&](std::string argument, Dtypes dtypes) {
      argument += number;
      Tensors list = list_of(call.tensor(argument.c_str()));
      gemm.check_per_column(argument.c_str(), list, dtypes);
      return list;
    };
    const bool half = dtype == at::kHalf;
    gemm.bias = factor("bias", {quantized ? at::kInt : half ? at::kHalf : at::kFloat});
    gemm.scale = factor("deq_scale",
                        half ? Dtypes{at::kLong, at::kUInt64, at::kFloat} : Dtypes{at::kBFloat16});
    gemm.antiquant_scale = factor("antiquant_scale", {dtype});
    gemm.antiquant_offset = factor("antiquant_offset", {dtype});
    if (quantized) gemm.check_integer_factors();
    return gemm.multiply(out)[0];
  }

  void activate_in_place(ActivationKind kind, const Tensor& values) const {
    if (!call.has_values() || values.numel() == 0) return;
    activate(kind, rows_of(values, values.size(1)), output_data(values), kernel_context());
  }

  Tensor gated_layer(ActivationKind kind) const {
    const Tensor both = layer('1', rows, at::kFloat);
    call.require(both.sym_size(1) % 2 == 0,
                 "for a gated activation, weight1 must have an even number of columns, but got ",
                 both.sym_size(1));
    const c10::SymInt n = both.sym_size(1) / 2;
    const Tensor gate = dense_copy(both.narrow_symint(1, 0, n));
    activate_in_place(kind, gate);
    return gate.mul_(both.narrow_symint(1, n, n)).to(dtype);
  }

  Tensor quantized_layer(ActivationKind kind) const {
    const c10::ScalarType working = dtype == at::kHalf ? at::kHalf : at::kFloat;
    const Tensor hidden = layer('1', rows, working);
    activate_in_place(kind, hidden);
    const std::int64_t experts = routed ? std::ssize(sizes) : 1;
    const c10::SymInt n = hidden.sym_size(1);
    const Tensor scale = routed ? call.shaped("scale", {at::kFloat}, {{experts}, {experts, n}})
                                : call.shaped("scale", {at::kFloat}, {{1}, {n}}).unsqueeze(0);
    const Tensor offset = call.shaped("offset", {at::kFloat}, {{experts}}).to(working);
    const Tensors parts = routed ? hidden.split_with_sizes(sizes) : Tensors{hidden};
    for (std::int64_t i = 0; i < experts; ++i) {
      parts[i].mul_(scale.select(0, i).to(working)).add_(offset.select(0, i));
    }
    return to_int8(hidden);
  }
};

Results ffn(const Call& call) {
  const FeedForward in{call};
  const auto check_factors = [&](bool needed, const char* when,
                                 std::initializer_list<const char*> names) {
    for (const char* name : names) {
      call.require(call.given(name) == needed, name,
                   needed ? " is needed for " : " must be None but for ", when);
    }
  };
  check_factors(in.quantized, "an int8 x", {"scale", "offset", "deq_scale1", "deq_scale2"});
  check_factors(in.int8_weights && !in.quantized, "a float x with int8 weights",
                {"antiquant_scale1", "antiquant_scale2", "antiquant_offset1", "antiquant_offset2"});
  const auto own = static_cast<int>(in.dtype);
  if (call.integer_or("output_dtype", own) != own)
    report_ignored(call, "output_dtype", "unless x is int8");
  // 1 lets the chip be less precise in float16.
  const bool fast = call.given("inner_precise") && call.mode("inner_precise", {0, 1}) == 1;
  call.require(!fast || in.int8_weights || in.dtype == at::kHalf,
               "inner_precise must be 0 for bfloat16, but got 1");
  const std::string_view name =
      call.word("activation", {"fastgelu", "gelu", "relu", "silu", "geglu", "swiglu", "reglu"});
  const bool gated = name.ends_with("glu");
  call.require(!gated || (fast && !in.routed && !in.int8_weights),
               "geglu, swiglu and reglu need float16 operands, no experts and inner_precise 1");

  const ActivationKind kind = activation_named(name);
  const Tensor hidden = gated          ? in.gated_layer(kind)
                        : in.quantized ? in.quantized_layer(kind)
                                       : in.layer('1', in.rows, in.dtype, kind);
  const Tensor out = in.layer('2', hidden, in.dtype);
  call.require(out.sym_size(1) == in.x.sym_size(-1), "weight2 must have the ", in.x.sym_size(-1),
               " columns of x, but got ", out.sym_size(1));
  return {out.view_symint(in.x.sym_sizes())};
}

const Operators kOperators{
    {.schema = "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, "
               "int[]? expert_tokens=None, int[]? expert_tokens_index=None, Tensor? bias1=None, "
               "Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None, "
               "Tensor? deq_scale1=None, Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, "
               "Tensor? antiquant_scale2=None, Tensor? antiquant_offset1=None, "
               "Tensor? antiquant_offset2=None, int? inner_precise=None, "
               "ScalarType? output_dtype=None) -> Tensor",
     .run = ffn,
     .tuned = true,
     .notes = "That `geglu`, `swiglu` and `reglu` activate the first half of the columns is "
              "inferred from `npu_swiglu`. With int8 operands and a float16 result, each hidden "
              "step is rounded to float16, as in upstream's test."},
};

}  // namespace
}  // namespace foothill::npu::ffn_ops
