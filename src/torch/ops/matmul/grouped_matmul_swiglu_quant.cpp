// A grouped product with what follows it: SwiGLU, the way back to the tokens, a sum, or a second
// product.

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/rowwise/activation.h"
#include "torch/device/memory/format.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::grouped_fusions {
namespace {

ListForm list_form(const Call& call, ListForm usual) {
  if (!call.given("group_list_type")) return usual;
  return static_cast<ListForm>(call.mode("group_list_type", {0, 1}));
}

/// A weight as (E, K, N). Five dimensions are the chip's tiles, (E, N tiles, K tiles, 16, n).
Tensor untiled(const Call& call, const char* argument, const Tensor& weight) {
  if (weight.dim() != 5) return weight;
  const c10::SymDimVector shape{weight.sym_size(0), weight.sym_size(2) * weight.sym_size(3),
                                weight.sym_size(1) * weight.sym_size(4)};
  if (!is_nz(format_of(weight))) return weight.permute({0, 2, 3, 1, 4}).reshape_symint(shape);
  // On a chip such a view shows the tiles of the matrices, whose bytes here keep their order.
  call.require<c10::NotImplementedError>(
      weight.is_view() && weight._base().dim() == 3 && weight.is_contiguous(), "an NZ ", argument,
      " of 5 dimensions is implemented only as a view of one of 3: pass that one");
  return weight.view_symint(shape);
}

/// The float32 product of quantised operands, cut by the call's group list.
Tensor dequantised(const Call& call, GroupedProduct& product, ListForm form,
                   const SmallFloatTypes& types) {
  const char* name = product.names.weight;
  call.require(!product.weight.empty(), name, " must not be an empty list");
  const Tensor given = product.weight[0];
  for (Tensor& weight : product.weight) weight = untiled(call, name, weight);
  product.read_group_list(call, form);
  if (has_small_floats(product) || !types.x.isNone() || !types.weight.isNone()) {
    return multiply_small_float_groups(call, product, types, at::kFloat);
  }
  call.require(types.scale.isNone() && types.per_token_scale.isNone(),
               "the dtypes of scales must be None but for small floats");
  const bool int4 = call.tensor("x", {at::kChar, at::kInt}, 2).scalar_type() == at::kInt;
  call.check_tensor(name, given, int4 ? Dtypes{at::kInt} : Dtypes{at::kChar, at::kInt});
  call.check_rank(name, product.weight[0], 3, 3);
  call.require(given.scalar_type() == at::kInt || given.dim() == 5 || is_chip(Generation::k950) ||
                   !call.has_values() || is_nz(format_of(given)),
               "an int8 ", name, " must be in the NZ format, from npu_format_cast");
  check_grouped_operands(call, product);
  check_integer_factors(call, product);
  return multiply_groups(call, product, at::kFloat)[0];
}

// SwiGLU and quantisation.

Tensor gated(const Call& call, const Tensor& product) {
  constexpr std::int64_t kMostColumns = 10240;
  const c10::SymInt n = product.sym_size(1);
  call.require(n % 2 == 0 && n > 0 && (is_chip(Generation::k950) || n <= kMostColumns),
               "N must be even, and but for an Ascend 950 at most ", kMostColumns, ", but got ", n);
  Tensor out = call.empty({product.sym_size(0), n / 2}, at::kFloat);
  if (call.has_values() && out.numel() > 0) {
    swiglu(rows_of(product, product.size(1)), output_data(out), kernel_context());
  }
  return out;
}

Results quantised(const Call& call, const Tensor& values, Code code) {
  const auto [codes, scales] = encoded_by_row(call, values, code, traits(code).largest);
  return {codes, scales};
}

Results swiglu_quant(const Call& call) {
  GroupedProduct product{.x = {call.tensor("x", {at::kChar})},
                         .weight = {call.tensor("weight")},
                         .bias = list_of(call.tensor("bias")),
                         .scale = {call.tensor("weight_scale")},
                         .per_token_scale = {call.tensor("x_scale")},
                         .names = {.scale = "weight_scale", .per_token_scale = "x_scale"}};
  call.require(product.is_a8w4() || product.bias.empty(),
               "bias must be None but for an int4 weight");
  const Tensor values = gated(call, dequantised(call, product, ListForm::kEnds, {}));
  Results results = quantised(call, values, Code::kInt8);
  results.emplace_back(mark_unwritten(call.empty({}, at::kFloat)));
  return results;
}

void smooth(const Call& call, const GroupedProduct& product, const Tensor& values) {
  if (!call.given("smooth_scale")) return;
  call.require(product.x[0].scalar_type() == at::kInt,
               "smooth_scale must be None but for an int4 x");
  const Tensor scale = call.shaped("smooth_scale", {at::kFloat},
                                   {{product.experts()}, {product.experts(), values.sym_size(1)}});
  if (!call.has_values()) return;
  for (const ExpertGroup& group : groups_of(call, product)) {
    values.narrow(0, group.first, group.count).mul_(scale.select(0, group.expert));
  }
}

/// dequant_dtype lets the chip be less precise, and tuning_config is a hint for its tiling.
Results swiglu_quant_v2(const Call& call) {
  const auto mode = [&](const char* argument, std::initializer_list<std::int64_t> choices) {
    return call.given(argument) ? call.mode(argument, choices) : 0;
  };
  constexpr std::int64_t kMx = 2;
  const std::int64_t dequant_mode = mode("dequant_mode", {0, is_chip(Generation::k950) ? kMx : 1});
  const bool to_mx = mode("quant_mode", {0, kMx}) == kMx;
  GroupedProduct product{
      .x = {call.tensor("x")},
      .weight = call.tensors("weight"),
      .bias = call.tensors("weight_assist_matrix"),
      .scale = call.tensors("weight_scale"),
      .per_token_scale = {call.tensor("x_scale")},
      .names = {
          .bias = "weight_assist_matrix", .scale = "weight_scale", .per_token_scale = "x_scale"}};
  const SmallFloatTypes types{call["x_dtype"], call["weight_dtype"], call["weight_scale_dtype"],
                              call["x_scale_dtype"]};
  const Tensor values =
      gated(call, dequantised(call, product, list_form(call, ListForm::kEnds), types));
  call.require(product.is_a8w4() || product.bias.empty(),
               "weight_assist_matrix must be None but for an int8 x with an int4 weight");
  const std::int64_t block_axes = product.scale[0].dim() - product.weight[0].dim() + 1;
  TORCH_CHECK(dequant_mode == block_axes && to_mx == (dequant_mode == kMx), call.op(),
              ": a weight_scale of shape ", product.scale[0].sym_sizes(), " needs dequant_mode ",
              block_axes, " and quant_mode ", block_axes == kMx ? kMx : 0);
  smooth(call, product, values);
  // The documents spell int8 as 0, and the schema as 1.
  const std::int64_t quant_dtype =
      std::max<std::int64_t>(call.given("quant_dtype") ? call.integer("quant_dtype", 0) : 0, 1);
  if (!to_mx) {
    return quantised(call, values,
                     checked_code(call, "quant_dtype", quant_dtype,
                                  {Code::kInt8, Code::kE4M3, Code::kE5M2, Code::kHiFloat8}));
  }
  const Results blocks =
      invoke("npu_dynamic_mx_quant", {values.to(at::kBFloat16)}, {{"dst_type", quant_dtype}});
  return {blocks[0], blocks[1].toTensor().view(at::kFloat8_e8m0fnu)};
}

// The way back to the tokens.

/// The sizes that upstream's document allows before the Ascend 950.
void report_sizes(const Call& call, const GroupedProduct& product, std::int64_t n) {
  if (is_chip(Generation::k950)) return;
  const std::int64_t k = product.x[0].size(1);
  const bool int4 = product.is_a8w4();
  if (int4 ? k == 2048 && n == 7168 : k % 16 == 0 && n % 32 == 0 && n >= 256) return;
  report_argument(call.op(),
                  c10::str(int4 ? "an int4 w needs K = 2048 and N = 7168"
                                : "K must be a multiple of 16, and N one of 32 from 256 on",
                           ", but got ", k, " and ", n),
                  "Use npu_grouped_matmul and npu_moe_finalize_routing.");
}

Results finalize_routing(const Call& call) {
  GroupedProduct product{.x = {call.tensor("x")},
                         .weight = {call.tensor("w")},
                         .bias = list_of(call.tensor("bias")),
                         .scale = {call.needed("scale")},
                         .offset = list_of(call.tensor("offset")),
                         .per_token_scale = list_of(call.tensor("pertoken_scale")),
                         .names = {.weight = "w", .per_token_scale = "pertoken_scale"}};
  call.require(is_chip(Generation::k950) || product.is_a8w4() || product.bias.empty(),
               "bias must be None but for an int4 w");
  if (call.given("dtype")) checked_dtype(call, "dtype", call.integer("dtype"), {at::kFloat});
  const SmallFloatTypes types{call["x_dtype"], call["w_dtype"], call["scale_dtype"],
                              call["pertoken_scale_dtype"]};
  const Tensor rows = dequantised(call, product, list_form(call, ListForm::kSizes), types);
  const c10::SymInt m = rows.sym_size(0);
  const std::int64_t batch = call.given("output_bs") ? call.integer("output_bs", 0, 16 * 1024) : 0;
  const c10::SymInt tokens = batch == 0 ? m : batch;
  const Tensor logit = call.shaped("logit", {at::kFloat}, {{m}});
  call.needed("row_index");
  const Tensor row_index = call.shaped("row_index", kIndices, {{m}});
  RowTerms terms;
  if (call.has_values()) {
    report_sizes(call, product, rows.size(1));
    // Rows after the last group are no token's, whatever their index says.
    const ExpertGroup last = groups_of(call, product).back();
    const Integers targets = integers_of(row_index.narrow(0, 0, last.first + last.count));
    call.check_range("row_index", targets, 0, tokens.expect_int() - 1);
    const std::vector<float> weights = floats_of(logit);
    for (std::int64_t row = 0; row < std::ssize(targets); ++row) {
      terms.push_back({targets[row], row, logit.defined() ? weights[row] : 1});
    }
  }
  const Tensor out = mix_rows(call, rows, terms, tokens);
  const Tensor shared = call.tensor("shared_input", {at::kBFloat16}, 2);
  if (!shared.defined()) return {out};
  call.shaped("shared_input", {}, {{shared.sym_size(0), rows.sym_size(1)}});
  const std::int64_t first =
      call.given("shared_input_offset") ? call.integer("shared_input_offset", 0) : 0;
  TORCH_CHECK(tokens - shared.sym_size(0) >= first, call.op(), ": the ", shared.sym_size(0),
              " rows of shared_input must fit in the ", tokens, " of the result, but start at ",
              first);
  out.narrow_symint(0, first, shared.sym_size(0))
      .add_(shared, call.given("shared_input_weight") ? call.real("shared_input_weight") : 1.0);
  return {out};
}

// The experts' weight gradients, added to a float32 sum.

Tensor weight_gradients(const Call& call) {
  call.mode("group_type", {2});
  const Tensor x = call.tensor("x", kHalves, 2);
  GroupedProduct product{
      .x = {x.t()}, .weight = {call.tensor("weight", {x.scalar_type()}, 2)}, .along_k = true};
  product.read_group_list(call, list_form(call, ListForm::kEnds));
  if (product.form == ListForm::kSizes) call.require_chip(Chips::kOnly950, "group_list_type 1");
  check_grouped_operands(call, product);
  const c10::SymInt groups = *product.list_length;
  const c10::SymInt n = product.weight[0].sym_size(1);
  const Tensor self =
      call.shaped("self", {at::kFloat}, {{groups, x.sym_size(1), n}, {groups * x.sym_size(1), n}});
  return multiply_groups(call, product, at::kFloat)[0].view_symint(self.sym_sizes());
}

/// Upstream's schema hides its write, which a graph could therefore not follow.
Results add(const Call& call) {
  const Tensor sum = weight_gradients(call).add_(call.tensor("self"));
  if (call.has_values()) {
    report_argument(call.op(), "the chip also writes the sum into self",
                    "Call npu_grouped_matmul_add_, on a clone if self must keep its values.");
  }
  return {sum};
}

Results add_in_place(const Call& call) {
  call.tensor("self").add_(weight_gradients(call));
  return {};
}

// Two products around an activation.

class FeedForward {
 public:
  explicit FeedForward(const Call& call)
      : call_(call),
        x_(call.tensor("x", {at::kHalf, at::kBFloat16, at::kChar})),
        routed_(call.given("expert_tokens") || call.given("expert_tokens_index")),
        dtype_(x_.scalar_type()) {
    call.tensor("x", {}, 2, 8);
    call.require(!call.given("expert_tokens") || !call.given("expert_tokens_index"),
                 "expert_tokens and expert_tokens_index should not have the value simultaneously");
    if (routed_) {
      sizes_ = call.integers(call.given("expert_tokens") ? "expert_tokens" : "expert_tokens_index",
                             0, std::numeric_limits<std::int32_t>::max());
      call.require(sizes_.size() <= 256, "there may be 256 experts, but got ", sizes_.size());
      if (!call.given("expert_tokens")) {
        call.require(std::ranges::is_sorted(sizes_),
                     "expert_tokens_index holds cumulative ends and must not decrease");
        std::adjacent_difference(sizes_.begin(), sizes_.end(), sizes_.begin());
      }
      TORCH_CHECK(rows().sym_size(0) == starts_of(sizes_).back(), call.op(),
                  ": the experts' tokens ", "must add up to the ", rows().sym_size(0),
                  " of x, but got ", starts_of(sizes_).back());
    }
    const bool int8_weights = call.tensor("weight1").scalar_type() == at::kChar;
    for (const char* argument : {"scale", "offset", "deq_scale1", "deq_scale2"}) {
      check_given(argument, is_quantised(), "an int8 x");
    }
    for (const char* argument :
         {"antiquant_scale1", "antiquant_scale2", "antiquant_offset1", "antiquant_offset2"}) {
      check_given(argument, int8_weights && !is_quantised(), "a float x with int8 weights");
    }
    if (is_quantised()) {
      dtype_ = call.given("output_dtype")
                   ? checked_dtype(call, "output_dtype", call.integer("output_dtype"), kHalves)
                   : at::kHalf;
    }
    if (call.given("output_dtype") &&
        call.integer("output_dtype") != static_cast<std::int64_t>(dtype_)) {
      report_ignored(call, "output_dtype", "unless x is int8");
    }
    // 1 lets the chip be less precise in float16.
    fast_ = call.given("inner_precise") && call.mode("inner_precise", {0, 1}) == 1;
    call.require(!fast_ || int8_weights || dtype_ == at::kHalf,
                 "inner_precise must be 0 for bfloat16, but got 1");
  }

  Tensor result() const {
    static const std::map<std::string_view, ActivationKind> kCurves{
        {"fastgelu", ActivationKind::kFastGelu}, {"gelu", ActivationKind::kGeluErf},
        {"relu", ActivationKind::kRelu},         {"silu", ActivationKind::kSilu},
        {"geglu", ActivationKind::kGeluErf},     {"swiglu", ActivationKind::kSilu},
        {"reglu", ActivationKind::kRelu}};
    const std::string_view name =
        call_.word("activation", {"fastgelu", "gelu", "relu", "silu", "geglu", "swiglu", "reglu"});
    const ActivationKind curve = kCurves.at(name);
    const Tensor hidden = name.ends_with("glu") ? gated_layer(curve)
                          : is_quantised()      ? quantised_layer(curve)
                                                : layer(1, rows(), dtype_, curve);
    const Tensor out = layer(2, hidden, dtype_);
    TORCH_CHECK(out.sym_size(1) == x_.sym_size(-1), call_.op(), ": weight2 must have the ",
                x_.sym_size(-1), " columns of x, but got ", out.sym_size(1));
    return out.view_symint(x_.sym_sizes());
  }

 private:
  bool is_quantised() const { return x_.scalar_type() == at::kChar; }
  Tensor rows() const { return x_.flatten(0, -2); }

  void check_given(const char* argument, bool needed, const char* when) const {
    call_.require(call_.given(argument) == needed, argument,
                  needed ? " is needed for " : " must be None but for ", when);
  }

  /// Layer 1 or 2, whose number ends the names of its arguments.
  Tensor layer(int number, const Tensor& in, c10::ScalarType dtype,
               std::optional<ActivationKind> activation = {}) const {
    const std::string name = c10::str("weight", number);
    const Tensor weight = call_.tensor(
        name.c_str(),
        is_quantised() || call_.given("antiquant_scale1") ? Dtypes{at::kChar} : Dtypes{dtype_},
        routed_ ? 3 : 2);
    call_.check_not_empty(name.c_str(), weight);
    GroupedProduct product{
        .x = {in}, .weight = {weight}, .names = {.weight = name.c_str()}, .activation = activation};
    if (routed_) product.set_group_list(sizes_, ListForm::kSizes);
    check_grouped_operands(call_, product);
    const auto factor = [&](const char* stem, Dtypes dtypes) {
      const std::string argument = c10::str(stem, number);
      Tensors list = list_of(call_.tensor(argument.c_str()));
      check_per_column(call_, product, argument.c_str(), list, dtypes);
      return list;
    };
    const bool half = dtype_ == at::kHalf;
    product.bias = factor("bias", {is_quantised() ? at::kInt : half ? at::kHalf : at::kFloat});
    product.scale = factor(
        "deq_scale", half ? Dtypes{at::kLong, at::kUInt64, at::kFloat} : Dtypes{at::kBFloat16});
    product.antiquant_scale = factor("antiquant_scale", {dtype_});
    product.antiquant_offset = factor("antiquant_offset", {dtype_});
    if (is_quantised()) check_integer_factors(call_, product);
    return multiply_groups(call_, product, dtype)[0];
  }

  void apply(ActivationKind curve, const Tensor& values) const {
    if (!call_.has_values() || values.numel() == 0) return;
    activate(curve, rows_of(values, values.size(1)), output_data(values), kernel_context());
  }

  Tensor gated_layer(ActivationKind curve) const {
    call_.require(!routed_ && fast_ && call_.tensor("weight1").scalar_type() == at::kHalf,
                  "geglu, swiglu and reglu need float16 operands, no experts and inner_precise 1");
    const Tensor both = layer(1, rows(), at::kFloat);
    TORCH_CHECK(both.sym_size(1) % 2 == 0, call_.op(),
                ": for a gated activation, weight1 must have ",
                "an even number of columns, but got ", both.sym_size(1));
    const c10::SymInt n = both.sym_size(1) / 2;
    const Tensor gate = both.narrow_symint(1, 0, n).clone(at::MemoryFormat::Contiguous);
    apply(curve, gate);
    return gate.mul_(both.narrow_symint(1, n, n)).to(dtype_);
  }

  /// For a float16 result each step is rounded to float16, as in upstream's test.
  Tensor quantised_layer(ActivationKind curve) const {
    const c10::ScalarType working = dtype_ == at::kHalf ? at::kHalf : at::kFloat;
    const Tensor hidden = layer(1, rows(), working);
    apply(curve, hidden);
    const std::int64_t experts = routed_ ? std::ssize(sizes_) : 1;
    const c10::SymInt n = hidden.sym_size(1);
    const Tensor scale = routed_ ? call_.shaped("scale", {at::kFloat}, {{experts}, {experts, n}})
                                 : call_.shaped("scale", {at::kFloat}, {{1}, {n}}).unsqueeze(0);
    const Tensor offset = call_.shaped("offset", {at::kFloat}, {{experts}}).to(working);
    const Tensors parts = routed_ ? hidden.split_with_sizes(sizes_) : Tensors{hidden};
    for (std::int64_t i = 0; i < experts; ++i) {
      parts[i].mul_(scale.select(0, i).to(working)).add_(offset.select(0, i));
    }
    return to_int8(hidden);
  }

  const Call& call_;
  Tensor x_;
  bool routed_;
  c10::ScalarType dtype_;
  bool fast_ = false;
  Integers sizes_;
};

Results ffn(const Call& call) { return {FeedForward(call).result()}; }

constexpr const char* kTiles = "an NZ weight of 5 dimensions that is no view of one of 3";

const Operators kFusions{
    {.schema = "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, "
               "Tensor weight_scale, Tensor x_scale, *, Tensor? bias=None, "
               "Tensor? offset=None) -> (Tensor, Tensor, Tensor)",
     .run = swiglu_quant,
     .tuned = true,
     .lacks = "offset",
     .limits = kTiles},
    {.schema = "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, "
               "Tensor[] weight_scale, Tensor x_scale, Tensor group_list, *, "
               "Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, "
               "Tensor? bias=None, int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, "
               "int? quant_dtype=1, int? group_list_type=0, int[]? tuning_config=None, "
               "int? x_dtype=None, int? weight_dtype=None, int? weight_scale_dtype=None, "
               "int? x_scale_dtype=None) -> (Tensor, Tensor)",
     .run = swiglu_quant_v2,
     .tuned = true,
     .lacks = "bias",
     .limits = kTiles},
    {.schema = "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, "
               "Tensor? scale=None, Tensor? bias=None, Tensor? offset=None, "
               "Tensor? pertoken_scale=None, Tensor? shared_input=None, Tensor? logit=None, "
               "Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0, "
               "int? shared_input_offset=0, int? output_bs=0, int? group_list_type=1, "
               "int[]? tuning_config=None, int? x_dtype=None, int? w_dtype=None, "
               "int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor",
     .run = finalize_routing,
     .tuned = true,
     .limits = kTiles},
    {.schema = "npu_grouped_matmul_add(Tensor self, Tensor x, Tensor weight, Tensor group_list, "
               "*, bool transpose_x=True, bool transpose_weight=False, int group_type=2, "
               "int? group_list_type=0) -> Tensor",
     .run = add,
     .tuned = true,
     .lacks = "transpose_x, transpose_weight"},
    {.schema = "npu_grouped_matmul_add_(Tensor(a!) self, Tensor x, Tensor weight, "
               "Tensor group_list, *, bool transpose_x=True, bool transpose_weight=False, "
               "int group_type=2, int? group_list_type=0) -> Tensor(a!)",
     .run = add_in_place,
     .tuned = true,
     .lacks = "transpose_x, transpose_weight"},
    {.schema = "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, "
               "int[]? expert_tokens=None, int[]? expert_tokens_index=None, Tensor? bias1=None, "
               "Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None, "
               "Tensor? deq_scale1=None, Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, "
               "Tensor? antiquant_scale2=None, Tensor? antiquant_offset1=None, "
               "Tensor? antiquant_offset2=None, int? inner_precise=None, "
               "ScalarType? output_dtype=None) -> Tensor",
     .run = ffn,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::grouped_fusions
