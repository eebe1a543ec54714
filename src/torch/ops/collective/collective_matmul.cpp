// Matmuls fused with a collective. A chip overlaps the two; here one follows the other.

#include "torch/ops/collective/ranks.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"
#include "torch/ops/matmul/quant_operand.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::collective_matmul {
namespace {

c10::IValue value_or_none(const Call& call, const char* argument) {
  return call.has(argument) ? call[argument] : c10::IValue();
}

void check_absent(const Call& call, std::initializer_list<const char*> arguments, const char* why) {
  for (const char* argument : arguments) {
    call.require(!call.given(argument), argument, " must be None ", why);
  }
}

/// comm_mode chooses the chip's engine for the collective.
void check_settings(const Call& call) {
  if (call.has("reduce_op")) call.word("reduce_op", {"sum"});
  if (call.has("comm_turn")) call.mode("comm_turn", {0});
  if (call.has("gather_index")) call.mode("gather_index", {0});
  if (!is_chip(Generation::k950)) call.word("comm_mode", {"ai_cpu", "aiv", ""});
}

void check_depth(const Call& call, const c10::SymInt& left, const c10::SymInt& right) {
  call.require(left == right, "The K-axis in the two inputs of Matmul must be equal, ", "but got ",
               left, " and ", right);
}

/// The product of two matrices of one 16-bit float type. The bias has been checked.
Tensor float_product(const Call& call, const Tensor& x1, const Tensor& x2, const Tensor& bias,
                     c10::ScalarType dtype) {
  call.check_tensor("the left operand", x1, kHalves);
  call.check_tensor("the right operand, like the left,", x2, {x1.scalar_type()});
  call.check_not_empty("the right operand", x2);
  check_depth(call, x1.sym_size(1), x2.sym_size(0));
  Tensor out = call.empty({x1.sym_size(0), x2.sym_size(1)}, dtype);
  if (!call.has_values()) return out;
  BatchEpilogue epilogue;
  set_bias(epilogue, bias);
  multiply_stacks(MatrixStack(x1), MatrixStack(x2), out, epilogue);
  return out;
}

/// The scales of a quantised product, and the arguments that say what their bytes hold.
struct Scales {
  Tensor left;
  Tensor right;
  c10::IValue left_dtype;
  c10::IValue right_dtype;
};

Tensor scaled_product(const Call& call, const Tensor& x1, const Tensor& x2, Scales scales,
                      c10::ScalarType dtype) {
  Tensor& right = scales.right;
  if (right.scalar_type() == at::kUInt64) right = right.view(at::kLong);
  if (right.dim() == 2 && right.sym_size(0) == 1 && right.sym_size(1) == x2.sym_size(1)) {
    right = right.squeeze(0);
  }
  if (right.dim() == 1 && scales.left.defined()) scales.left = scales.left.flatten();
  return invoke("npu_quant_matmul", {x1, x2, right},
                {{"pertoken_scale", scales.left},
                 {"bias", call.tensor("bias")},
                 {"output_dtype", static_cast<std::int64_t>(dtype)},
                 {"x1_dtype", value_or_none(call, "x1_dtype")},
                 {"x2_dtype", value_or_none(call, "x2_dtype")},
                 {"pertoken_scale_dtype", scales.left_dtype},
                 {"scale_dtype", scales.right_dtype},
                 {"group_sizes", value_or_none(call, "group_sizes")}})[0]
      .toTensor();
}

/// `usual`, unless y_dtype names another.
c10::ScalarType checked_y_dtype(const Call& call, c10::ScalarType usual, Dtypes allowed) {
  return checked_dtype(call, "y_dtype",
                       call.given("y_dtype") ? call.integer("y_dtype") : static_cast<int>(usual),
                       allowed);
}

// All-reduce.

/// One rank's share in float32, without x3, and the dtype of the result.
std::pair<Tensor, c10::ScalarType> own_share(const Call& call, const Tensor& x1, const Tensor& x2) {
  if (x1.element_size() == 1) {
    check_absent(call, {"antiquant_scale", "antiquant_offset"}, "for a quantised x1");
    const Scales scales{call.tensor("pertoken_scale"), call.needed("dequant_scale"),
                        call["pertoken_scale_dtype"], call["dequant_scale_dtype"]};
    const bool brain = scales.right.scalar_type() == at::kBFloat16;
    const c10::ScalarType dtype = checked_y_dtype(call, brain ? at::kBFloat16 : at::kHalf, kFloats);
    if (!is_chip(Generation::k950)) {
      call.tensor("x2", {at::kChar});
      call.tensor("bias", {at::kInt});
      call.require(scales.left.defined() || scales.right.scalar_type() != at::kFloat,
                   "a float32 dequant_scale needs pertoken_scale, or npu_trans_quant_param");
    }
    return {scaled_product(call, x1, x2, scales, dtype).to(at::kFloat), dtype};
  }
  check_absent(call,
               {"dequant_scale", "pertoken_scale", "group_sizes", "dequant_scale_dtype",
                "pertoken_scale_dtype"},
               "unless x1 is quantised");
  const c10::ScalarType dtype = checked_y_dtype(call, x1.scalar_type(), {x1.scalar_type()});
  if (call.given("x1_dtype")) {
    checked_dtype(call, "x1_dtype", call.integer("x1_dtype"), {dtype});
  }
  if (x2.element_size() == 2) {
    check_absent(call, {"antiquant_scale", "antiquant_offset", "x2_dtype"}, "for a float x2");
    call.mode("antiquant_group_size", {0});
    const Tensor bias = call.shaped("bias", {dtype}, {{x2.sym_size(1)}});
    return {float_product(call, x1, x2, bias, at::kFloat), dtype};
  }
  if (!is_chip(Generation::k950)) call.tensor("x2", {at::kChar});
  const Tensor share =
      invoke("npu_weight_quant_batchmatmul",
             {x1, x2, call.needed("antiquant_scale", {dtype}), call.tensor("antiquant_offset")},
             {{"antiquant_group_size", call["antiquant_group_size"]},
              {"weight_dtype", call["x2_dtype"]}})[0]
          .toTensor()
          .to(at::kFloat);
  const Tensor bias = call.shaped("bias", {dtype}, {{share.sym_size(1)}});
  return {bias.defined() ? share.add_(bias) : share, dtype};
}

Results mm_all_reduce(const Call& call) {
  Ranks ranks(call, "hcom");
  check_settings(call);
  call.tensor("x1", {}, 2, 3);
  const Tensor x1 = call.tensor("x1");
  call.check_not_empty("x1", x1);
  const auto [share, dtype] = own_share(call, x1.flatten(0, -2), call.tensor("x2", {}, 2));
  c10::SymDimVector shape(x1.sym_sizes());
  shape.back() = share.sym_size(1);
  const Tensor total = share.view_symint(shape);
  if (const Tensor x3 = call.shaped("x3", {dtype}, {shape}); x3.defined()) total.add_(x3);
  if (is_chip(Generation::kA2)) ranks.chip_takes({1, 2, 4, 8});
  ranks.plan(1, dtype);
  ranks.all_reduce(total);
  return {call.empty(shape, dtype).copy_(total)};
}

// All-gather and reduce-scatter.

/// The operands of a tensor-parallel layer.
class Layer {
 public:
  explicit Layer(const Call& call)
      : x1(call.tensor("self", {}, 2)),
        scales{call.tensor("x1_scale"), call.tensor("x2_scale"),
               value_or_none(call, "x1_scale_dtype"), value_or_none(call, "x2_scale_dtype")},
        call_(call),
        x2_(call.tensor("x2", {}, 2)) {
    check_settings(call);
    call.check_not_empty("x1", x1);
    TORCH_CHECK(x1.sym_size(0) == 1 || !is_transposed(x1), call.op(),
                ": x1 must not be transposed, but got strides ", x1.sym_strides());
    const bool packed = call.given("x1_dtype");
    if (!packed) check_depth(call, x1.sym_size(1), x2_.sym_size(0));
    TORCH_CHECK(packed || (x1.sym_size(1) >= 256 && x1.sym_size(1) < kMaxLastDimension), call.op(),
                ": K must be from 256 to ", kMaxLastDimension - 1, ", but got ", x1.sym_size(1));
    dtype = is_quantised() ? check_scales() : check_floats();
    const Tensor bias = call.tensor("bias");
    call.require(!bias.defined() || is_chip(Generation::k950) || !call.has_values() ||
                     !bias.any().item<bool>(),
                 "bias must be all zeros but on an Ascend 950");
  }

  /// A float product has `wide` as its dtype.
  Tensor product(c10::ScalarType wide) const {
    return is_quantised() ? scaled_product(call_, x1, x2_, scales, dtype)
                          : float_product(call_, x1, x2_, call_.tensor("bias"), wide);
  }

  Tensor x1;
  Scales scales;
  c10::ScalarType dtype = at::kHalf;

 private:
  bool is_quantised() const { return x1.element_size() == 1; }

  c10::ScalarType check_floats() const {
    check_absent(call_, {"x1_scale", "x2_scale", "group_sizes", "x1_dtype", "x2_dtype"},
                 "unless x1 is quantised");
    const c10::ScalarType own = call_.tensor("self", kHalves).scalar_type();
    call_.tensor("x2", {own});
    call_.shaped("bias", {own}, {{x2_.sym_size(1)}});
    return checked_y_dtype(call_, own, {own});
  }

  c10::ScalarType check_scales() const {
    call_.needed("x2_scale");
    if (call_.has("y_dtype")) {
      call_.require_chip(Chips::kOnly950, "a quantised x1");
      return checked_dtype(call_, "y_dtype", call_.integer("y_dtype"), kFloats);
    }
    call_.require(
        is_chip(Generation::k950) || call_.word("comm_mode", {"ai_cpu", "aiv", ""}) == "aiv",
        "When comm_mode is ai_cpu, quantization not supported: pass comm_mode='aiv'");
    call_.tensor("self", {at::kChar});
    call_.tensor("x2", {at::kChar});
    call_.shaped("x1_scale", {at::kFloat}, {{x1.sym_size(0), 1}});
    call_.shaped("x2_scale", {at::kFloat, at::kLong}, {{1, x2_.sym_size(1)}});
    if (scales.right.scalar_type() == at::kLong) return at::kHalf;
    if (!call_.given("output_dtype")) return at::kBFloat16;
    return checked_dtype(call_, "output_dtype", call_.integer("output_dtype"), kHalves);
  }

  const Call& call_;
  Tensor x2_;
};

/// The forms for the Ascend 950 also return the largest magnitude, if asked to.
Results with_unasked_amax(const Call& call, Results results) {
  if (call.has("amax_output")) results.emplace_back(call.empty({0}, at::kFloat));
  return results;
}

/// The forms with a y_dtype are for the Ascend 950.
void check_layer_group(const Call& call, const Ranks& ranks) {
  if (call.has("y_dtype")) return ranks.chip_takes({2, 4, 8, 16, 32, 64});
  if (is_chip(Generation::kA2)) return ranks.chip_takes({2, 4, 8});
  ranks.chip_takes({2, 4, 8, 16, 32});
}

Results all_gather_mm(const Call& call) {
  Ranks ranks(call, "hcom", "world_size");
  Layer layer(call);
  Tensor& scale = layer.scales.left;
  if (scale.defined()) {
    // Each rank's rows keep their own scale, even if it is one for all of them.
    if (scale.dim() < 2 && scale.sym_numel() == 1)
      scale = scale.expand_symint({layer.x1.sym_size(0)});
    constexpr std::int64_t kBlock = 128;
    const c10::SymInt rows = layer.x1.sym_size(0);
    call.require(scale.sym_size(0) == rows || scale.sym_size(0) * kBlock == rows,
                 "x1_scale must have a row for each 1 or ", kBlock, " of the ", rows,
                 " rows of x1, but got shape ", scale.sym_sizes());
  }
  check_layer_group(call, ranks);
  ranks.plan(scale.defined() ? 2 : 1, layer.x1.scalar_type());
  layer.x1 = ranks.all_gather(layer.x1);
  if (scale.defined()) scale = ranks.all_gather(scale);
  const Tensor out = layer.product(layer.dtype);
  return with_unasked_amax(
      call, {out, call.flag("gather_output") ? layer.x1 : call.empty({0}, layer.x1.scalar_type())});
}

void check_divides(const Call& call, const Ranks& ranks, const char* what,
                   const c10::SymInt& size) {
  call.require(size % ranks.size() == 0, "world_size, ", ranks.size(), ", must divide ", what,
               ", but got ", size);
}

/// The parts that the ranks sent, as a dimension of their own.
Tensor by_rank(const Ranks& ranks, const Tensor& rows) {
  return rows.view_symint({ranks.size(), rows.sym_size(0) / ranks.size(), rows.sym_size(1)});
}

Results mm_reduce_scatter(const Call& call) {
  Ranks ranks(call, "hcom", "world_size");
  const Layer layer(call);
  check_divides(call, ranks, "the rows of x1", layer.x1.sym_size(0));
  if (!call.has("y_dtype")) check_layer_group(call, ranks);
  ranks.plan(1, layer.dtype);
  const Tensor shares = by_rank(ranks, ranks.all_to_all(layer.product(at::kFloat)));
  return with_unasked_amax(call, {shares.sum(0, /*keepdim=*/false, at::kFloat).to(layer.dtype)});
}

// All-to-all.

/// Checks what both orders take, and gives the bias.
Tensor checked_exchange(const Call& call, const Integers& axes) {
  call.require_chip(Chips::kFromA3, "this operator");
  check_settings(call);
  const Tensor x1 = call.tensor("x1", kHalves, 2);
  const Tensor x2 = call.tensor("x2", {x1.scalar_type()}, 2);
  const Integers given = call.integers("all2all_axes");
  TORCH_CHECK(given.empty() || given == axes, call.op(), ": all2all_axes must be None or ",
              c10::IntArrayRef(axes), ", but got ", c10::IntArrayRef(given));
  const c10::ScalarType usual = x1.scalar_type() == at::kHalf ? at::kHalf : at::kFloat;
  return call.shaped(
      "bias", is_chip(Generation::k950) ? Dtypes{x1.scalar_type(), at::kFloat} : Dtypes{usual},
      {{x2.sym_size(1)}});
}

Results all_to_all_matmul(const Call& call) {
  Ranks ranks(call, "hcom", "world_size");
  const Tensor bias = checked_exchange(call, {-2, -1});
  const Tensor x1 = call.tensor("x1");
  const Tensor x2 = call.tensor("x2");
  check_divides(call, ranks, "the rows of x1", x1.sym_size(0));
  check_depth(call, x1.sym_size(1) * ranks.size(), x2.sym_size(0));
  ranks.chip_takes({2, 4, 8, 16});
  const Tensor rows = by_rank(ranks, ranks.all_to_all(x1)).transpose(0, 1).contiguous().flatten(1);
  return {float_product(call, rows, x2, bias, x1.scalar_type()),
          call.flag("all2all_out_flag") ? rows : Tensor()};
}

Results matmul_all_to_all(const Call& call) {
  Ranks ranks(call, "hcom", "world_size");
  const Tensor bias = checked_exchange(call, {-1, -2});
  const Tensor x1 = call.tensor("x1");
  const Tensor x2 = call.tensor("x2");
  check_divides(call, ranks, "the columns of x2", x2.sym_size(1));
  ranks.chip_takes({2, 4, 8, 16});
  const Tensor parts =
      float_product(call, x1, x2, bias, x1.scalar_type())
          .view_symint({x1.sym_size(0), ranks.size(), x2.sym_size(1) / ranks.size()});
  return {ranks.all_to_all(parts.transpose(0, 1).flatten(0, 1))};
}

// All-to-all of uneven parts, around the experts' product.

/// A count of tokens for each rank, and within it for each of a rank's experts.
struct TokenCounts {
  TokenCounts(const Call& call, const char* argument, std::int64_t ranks, std::int64_t experts)
      : table(call.integers(argument, 0, /*most=*/52428800)), of_rank(ranks), of_expert(experts) {
    call.require(std::ssize(table) == ranks * experts, argument, " must have an ",
                 "entry for each of ", experts, " experts on ", ranks, " ranks, but has ",
                 table.size());
    for (std::int64_t i = 0; i < std::ssize(table); ++i) {
      of_rank[i / experts] += table[i];
      of_expert[i % experts] += table[i];
      total += table[i];
    }
  }

  Integers table;
  Integers of_rank;
  Integers of_expert;
  std::int64_t total = 0;
};

/// The checked arguments of both orders.
class ExpertLayer {
 public:
  ExpertLayer(const Call& call, const Ranks& ranks)
      : x(call.tensor("gmm_x", kHalves, 2)),
        weight(checked_weight(call, x)),
        sent(call, "send_counts", ranks.size(), expert_count(call, weight)),
        received(call, "recv_counts", ranks.size(), std::ssize(sent.of_expert)),
        call_(call) {
    check_settings(call);
    call.require(sent.table.size() <= 256, "there may be 256 experts in all, but got ",
                 sent.table.size());
    TORCH_CHECK(x.sym_size(0) == sent.total, call.op(), ": send_counts must add up to the ",
                x.sym_size(0), " rows of gmm_x, but got ", sent.total);
    check_grouped_operands(call, described(x, sent));
    if (is_chip(Generation::kA3)) ranks.chip_takes({8, 16, 32, 64, 128});
    if (!call.given("mm_x") && !call.given("mm_weight")) return;
    call.needed("mm_x");
    call.needed("mm_weight");
    const Tensor own = call.tensor("mm_weight", {}, 2);
    shared = float_product(call, call.tensor("mm_x", {}, 2),
                           call.flag("trans_mm_weight") ? own.t() : own, {},
                           call.tensor("mm_x").scalar_type());
  }

  /// `rows` are in the order of their experts.
  Tensor product(const Tensor& rows, const TokenCounts& counts) const {
    return multiply_groups(call_, described(rows, counts), x.scalar_type())[0];
  }

  const Tensor x;
  const Tensor weight;
  const TokenCounts sent;
  const TokenCounts received;
  Tensor shared;  ///< The shared expert's result, if there is one.

 private:
  static Tensor checked_weight(const Call& call, const Tensor& x) {
    call.require_chip(Chips::kFromA3, "this operator");
    const Tensor weight = call.tensor("gmm_weight", {x.scalar_type()}, 3);
    call.check_not_empty("gmm_weight", weight);
    return call.flag("trans_gmm_weight") ? weight.mT() : weight;
  }

  static std::int64_t expert_count(const Call& call, const Tensor& weight) {
    const std::int64_t experts = weight.sym_size(0).guard_int(__FILE__, __LINE__);
    call.require(experts <= 32, "a rank may have 32 experts, but got ", experts);
    return experts;
  }

  GroupedProduct described(const Tensor& rows, const TokenCounts& counts) const {
    GroupedProduct product{.x = {rows}, .weight = {weight}, .names = {.weight = "gmm_weight"}};
    product.set_group_list(counts.of_expert, ListForm::kSizes);
    return product;
  }

  const Call& call_;
};

Results alltoallv_gmm(const Call& call) {
  Ranks ranks(call, "hcom", "ep_world_size");
  const ExpertLayer layer(call, ranks);
  const TokenCounts& counts = layer.received;
  const Tensor arrived =
      ranks.all_to_all(layer.x, layer.sent.of_rank, counts.of_rank, counts.total);
  const RowTerms terms =
      call.has_values() ? transposing_terms(counts.table, ranks.size()) : RowTerms();
  const Tensor rows = mix_rows(call, arrived, terms, counts.total);
  return {layer.product(rows, counts), layer.shared,
          call.flag("permute_out_flag") ? rows : Tensor()};
}

Results gmm_alltoallv(const Call& call) {
  Ranks ranks(call, "hcom", "ep_world_size");
  const ExpertLayer layer(call, ranks);
  const TokenCounts& counts = layer.sent;
  const RowTerms terms =
      transposing_terms(transposed_table(counts.table, ranks.size()), std::ssize(counts.of_expert));
  const Tensor rows = mix_rows(call, layer.product(layer.x, counts), terms, counts.total);
  return {ranks.all_to_all(rows, counts.of_rank, layer.received.of_rank, layer.received.total),
          layer.shared};
}

constexpr const char* kAmax = "quant_scale, block_size, amax_output";
constexpr const char* kCountTensors = "send_counts_tensor, recv_counts_tensor";

const Operators kCollectiveMatmuls{
    {.schema = "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', "
               "Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
               "Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None, "
               "Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
               "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, "
               "int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
               "int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, "
               "int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
     .run = mm_all_reduce,
     .tuned = true,
     .lacks = "comm_quant_scale_1, comm_quant_scale_2, comm_quant_mode"},
    {.schema = "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
               "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
               "int gather_index=0, bool gather_output=True, int comm_turn=0, "
               "ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)",
     .run = all_gather_mm,
     .tuned = true},
    {.schema = "npu_all_gather_quant_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
               "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
               "Tensor? quant_scale=None, int block_size=0, int gather_index=0, "
               "bool gather_output=True, int comm_turn=0, int[]? group_sizes=None, "
               "bool amax_output=False, int? y_dtype=None, int? x1_dtype=None, "
               "int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None, "
               "str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
     .run = all_gather_mm,
     .tuned = true,
     .lacks = kAmax},
    {.schema = "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, "
               "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, "
               "Tensor? x2_scale=None, int comm_turn=0, ScalarType? output_dtype=None, "
               "str? comm_mode=None) -> Tensor",
     .run = mm_reduce_scatter,
     .tuned = true},
    {.schema = "npu_quant_mm_reduce_scatter(Tensor self, Tensor x2, str hcom, int world_size, *, "
               "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, "
               "Tensor? x2_scale=None, Tensor? quant_scale=None, int block_size=0, "
               "int comm_turn=0, int[]? group_sizes=None, bool amax_output=False, "
               "int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
               "int? x1_scale_dtype=None, int? x2_scale_dtype=None, str? comm_mode=None) -> "
               "(Tensor, Tensor)",
     .run = mm_reduce_scatter,
     .tuned = true,
     .lacks = kAmax},
    {.schema = "npu_all_to_all_matmul(Tensor x1, Tensor x2, str hcom, int world_size, "
               "Tensor? bias=None, int[]? all2all_axes=None, bool all2all_out_flag=True, "
               "str? comm_mode=None) -> (Tensor, Tensor)",
     .run = all_to_all_matmul,
     .tuned = true},
    {.schema = "npu_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, "
               "Tensor? bias=None, int[]? all2all_axes=None, str? comm_mode=None) -> Tensor",
     .run = matmul_all_to_all,
     .tuned = true},
    {.schema = "npu_alltoallv_gmm(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, "
               "int[] send_counts, int[] recv_counts, *, Tensor? send_counts_tensor=None, "
               "Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, "
               "bool trans_gmm_weight=False, bool trans_mm_weight=False, "
               "bool permute_out_flag=False, str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
     .run = alltoallv_gmm,
     .tuned = true,
     .lacks = kCountTensors},
    {.schema = "npu_gmm_alltoallv(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, "
               "int[] send_counts, int[] recv_counts, *, Tensor? send_counts_tensor=None, "
               "Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, "
               "bool trans_gmm_weight=False, bool trans_mm_weight=False, str? comm_mode=None) -> "
               "(Tensor, Tensor)",
     .run = gmm_alltoallv,
     .tuned = true,
     .lacks = kCountTensors},
};

}  // namespace
}  // namespace foothill::npu::collective_matmul
