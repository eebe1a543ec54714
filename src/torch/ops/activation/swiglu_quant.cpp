// SwiGLU for groups of rows: clipped, or quantised with float32 scales or to MX.

#include "torch/ops/activation/glu.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/quant/encode.h"

namespace foothill::npu::glu::swiglu_quant_ops {
namespace {

using enum Code;

/// Upstream alternates the elements of all dimensions from `dim` on, and not the slices of `dim`.
Halves deinterleave(const Tensor& x, std::int64_t dim, c10::SymIntArrayRef halved) {
  const Tensor pairs = x.flatten(dim).unflatten(-1, {-1, 2});
  return {pairs.select(-1, 0).reshape_symint(halved), pairs.select(-1, 1).reshape_symint(halved)};
}

Tensor clipped(const Halves& x, float limit, float alpha, float bias) {
  const Tensor gate = x.gate.clamp_max(limit).contiguous();
  return gate.mul_(gate.mul(alpha).sigmoid_()).mul_(x.linear.clamp(-limit, limit).add_(bias));
}

Tensor plain_swiglu(const Tensor& x, std::int64_t dim, bool gate_first) {
  if (gate_first && x.sym_numel() > 0) return invoke("npu_swiglu", {x, dim})[0].toTensor();
  const auto [gate, linear] = split(x, dim, gate_first);
  return invoke("aten::silu", {gate})[0].toTensor().mul_(linear).contiguous();
}

/// The SwiGLU that `swiglu_mode` selects, of float32 values.
Tensor swiglu_by_mode(const Call& call, const Tensor& x, std::int64_t dim, std::int64_t mode) {
  const c10::SymDimVector halved = halved_shape(call, "x", x, dim);
  const double limit = call.real("clamp_limit");
  const double alpha = call.real("glu_alpha"), bias = call.real("glu_bias");
  call.require(std::isfinite(limit) && limit > 0, "clamp_limit should be positive finite, but got ",
               limit);
  call.require(std::isfinite(alpha) && std::isfinite(bias),
               "glu_alpha and glu_bias should be finite, but got ", alpha, " and ", bias);
  const bool gate_first = call.flag("activate_left");
  if (mode == 0 && (limit != 7 || alpha != 1.702 || bias != 1)) {
    report_argument(call,
                    "the chip ignores clamp_limit, glu_alpha and glu_bias when swiglu_mode is 0",
                    "Leave them out, or pass another swiglu_mode.");
  }
  if (mode == 0) return plain_swiglu(x, dim, gate_first);
  const Halves halves = mode == 1 ? deinterleave(x, dim, halved) : split(x, dim, gate_first);
  return clipped(halves, limit, alpha, bias);
}

c10::SymInt group_count(const Call& call, Dtypes dtypes) {
  const Tensor list = nonempty(call, "group_index", dtypes, 1, 1);
  return list.defined() ? list.sym_size(0) : 1;
}

/// A row or a value for each group, as a matrix. One group's row may come as a vector.
Tensor by_group(const Call& call, const char* name, Dtypes dtypes, const c10::SymInt& groups,
                const c10::SymInt& width) {
  const Tensor factors = groups == 1
                             ? call.shaped(name, dtypes, {{1, width}, {width}, {1}, {1, 1}})
                             : call.shaped(name, dtypes, {{groups, width}, {groups}, {groups, 1}});
  return factors.defined() ? factors.reshape_symint({groups, -1}) : factors;
}

Results clipped_swiglu(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2, kMaxRank);
  const std::int64_t dim = call.axis("dim", x.dim());
  const c10::SymDimVector halved = halved_shape(call, "x", x, dim);
  group_count(call, {at::kLong});
  const Tensor x32 = x.to(at::kFloat);
  const Halves halves = call.flag("interleaved") ? deinterleave(x32, dim, halved)
                                                 : split(x32, dim, /*gate_first=*/true);
  const Tensor y = clipped(halves, call.real("limit"), call.real("alpha"), call.real("bias"));
  const Tensor rows = y.unsqueeze(0).flatten(0, dim);
  mark_ungrouped(rows, row_groups(call, "group_index", Grouping::kSizes, rows.sym_size(0)));
  return {y.to(x.scalar_type())};
}

Results swiglu_quant(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2, kMaxRank);
  c10::SymDimVector shape = halved_shape(call, "x", x, x.dim() - 1);
  const bool dynamic = call.mode("quant_mode", {0, 1}) == 1;
  const Grouping grouping =
      call.mode("group_list_type", {0, 1}) == 0 ? Grouping::kEnds : Grouping::kSizes;
  const Code code = code_argument(call, "dst_type", {kInt8, kInt4});
  call.require(x.sym_size(-1) <= 8192 && (code == kInt8 || x.sym_size(-1) % 4 == 0),
               "the last dimension of x must be at most 8192, and for int4 a multiple of 4, but ",
               "got shape ", x.sym_sizes());
  const c10::SymInt count = group_count(call, {at::kInt});
  const Tensor smooth = by_group(call, "smooth_scales", {at::kFloat}, count, shape.back());
  const Tensor offsets = by_group(call, "offsets", {at::kFloat}, count, shape.back());
  if (!dynamic && (smooth.defined() || offsets.defined())) {
    call.check_shape("offsets, like smooth_scales,", call.needed("offsets"),
                     {call.needed("smooth_scales").sym_sizes()});
  }

  const Tensor y = plain_swiglu(x.to(at::kFloat), -1, call.flag("activate_left"));
  const Tensor rows = y.flatten(0, -2);
  const std::vector<Band> groups = row_groups(call, "group_index", grouping, rows.sym_size(0));
  if (dynamic) report_ignored(call, "offsets", "in the dynamic mode");
  scale_groups(rows, groups, smooth, dynamic ? Tensor() : offsets);
  const Tensor scale = dynamic ? y.abs().amax(-1).reciprocal_().mul_(traits(code).largest)
                               : mark_unwritten(call.empty(replace_last(y, 1, {}), at::kFloat));
  if (dynamic) y.mul_(scale.unsqueeze(-1));
  mark_ungrouped(scale.flatten(), groups);
  if (code == kInt4) shape.back() /= 2;
  const Tensor codes = call.empty(shape, at::kChar);
  if (call.has_values()) encode_into(codes, y, code);
  mark_ungrouped(codes.flatten(0, -2), groups);
  return {codes, scale};
}

/// `x` as float32, with the call's scales and bias applied.
Tensor dequantized(const Call& call, const Tensor& x, const c10::SymInt& count) {
  const Tensor weight_scale = by_group(call, "weight_scale", {at::kFloat}, count, x.sym_size(-1));
  if (x.scalar_type() != at::kInt) {
    call.require(!call.given("activation_scale") && !call.given("bias"),
                 "activation_scale and bias must be None unless x is int32");
    call.implemented(!weight_scale.defined(), "weight_scale with a float x");
    return x.to(at::kFloat);
  }
  call.require(!call.given("bias") || !call.given("group_index"),
               "bias must be None when group_index is given");
  if (!is_chip(Generation::k950)) call.tensor("bias", {at::kInt});
  const Tensor bias =
      by_group(call, "bias", {at::kInt, at::kFloat, at::kHalf, at::kBFloat16}, 1, x.sym_size(-1));
  const bool bias_first = bias.defined() && bias.scalar_type() == at::kInt;
  Tensor x32 = (bias_first ? x.add(bias) : x).to(at::kFloat).contiguous();
  const Tensor rows = x32.flatten(0, -2);
  const c10::SymInt height = rows.sym_size(0);
  const Tensor by_row =
      call.shaped("activation_scale", {at::kFloat},
                  {replace_last(x, 1, {1}), replace_last(x, 1, {}), {height}, {height, 1}});
  scale_groups(rows, row_groups(call, "group_index", Grouping::kSizes, height), weight_scale);
  if (by_row.defined()) rows.mul_(by_row.flatten().unsqueeze(1));
  if (bias.defined() && !bias_first) rows.add_(bias);
  return x32;
}

/// Chips before the 950 give int8, round to even and activate the last dimension, whatever is
/// asked.
void report_950_options(const Call& call, std::int64_t rank) {
  constexpr const char* kWhen = "before the Ascend 950";
  const auto type = element_type(call.integer_or("dst_type", -1));
  const std::int64_t dim = call.integer_or("activate_dim", -1);
  if (!type || type->code != kInt8) report_ignored(call, "dst_type", kWhen);
  if (call.integer_or("round_mode", 0) != 0) report_ignored(call, "round_mode", kWhen);
  if (dim != -1 && dim != rank - 1) report_ignored(call, "activate_dim", kWhen);
}

Rounding read_rounding(const Call& call, Code code) {
  const std::int64_t mode = call.given("round_mode") ? call.integer("round_mode", 0, 4) : 0;
  if (mode == 0 || (mode == 1 && code == kHiFloat8)) return Rounding::kNearestEven;
  call.implemented(mode <= 2 && traits(code).bits == 4, "round_mode ", mode, " for ",
                   element_type(code).name);
  return mode == 1 ? Rounding::kNearestAway : Rounding::kDown;
}

Results dequant_swiglu_quant(const Call& call) {
  const Tensor x = call.tensor("x", {at::kInt, at::kHalf, at::kBFloat16}, 2, kMaxRank);
  const bool dynamic = call.mode("quant_mode", {0, 1}) == 1;
  const std::int64_t mode = call.mode("swiglu_mode", {0, 1, 2});
  const bool on_950 = is_chip(Generation::k950);
  if (!on_950) report_950_options(call, x.dim());
  const Code code =
      on_950 ? code_argument(call, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8, kE2M1, kE1M2})
             : kInt8;
  const Rounding rounding = on_950 ? read_rounding(call, code) : Rounding::kNearestEven;
  const std::int64_t dim =
      on_950 && call.given("activate_dim") ? call.axis("activate_dim", x.dim()) : x.dim() - 1;
  const c10::SymInt width = halved_shape(call, "x", x, dim).back();
  const c10::SymInt count = group_count(call, {at::kLong});
  if (call.given("group_index")) {
    call.require(dim == x.dim() - 1,
                 "group_index must be None unless activate_dim is the last dimension");
    call.require(on_950 || (width <= 10496 && width % 64 == 0),
                 "with group_index, half the last dimension of x must be a multiple of 64 up to ",
                 "10496, but got shape ", x.sym_sizes());
  }
  if (!dynamic) call.tensor("quant_scale", {at::kFloat});
  const Tensor quant_scale = by_group(call, "quant_scale", kFloats, count, width);
  const Tensor quant_offset = by_group(call, "quant_offset", kFloats, count, width);

  const Tensor y = swiglu_by_mode(call, dequantized(call, x, count), dim, mode);
  const Tensor rows = y.flatten(0, -2);
  const auto groups = row_groups(call, "group_index", Grouping::kSizes, rows.sym_size(0));
  Tensor codes, scale;
  if (dynamic) {
    report_ignored(call, "quant_offset", "in the dynamic mode");
    scale_groups(rows, groups, quant_scale);
    std::tie(codes, scale) = encoded_by_row(call, y, code, traits(code).largest, rounding);
    mark_ungrouped(scale.flatten(), groups);
  } else {
    scale_groups(rows, groups, quant_scale, quant_offset, /*divide=*/true);
    codes = encoded(call, y, code, rounding);
    scale = mark_unwritten(call.empty(replace_last(y, 1, {}), at::kFloat));
  }
  mark_ungrouped(codes.flatten(0, -2), groups);
  return {codes, scale};
}

Results swiglu_mx_quant(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 2, kMaxRank - 1).to(at::kFloat);
  const Tensor y =
      swiglu_by_mode(call, x, call.axis("activate_dim", x.dim()), call.mode("swiglu_mode", {0, 1}));
  return mx_quantize(call, y, call.axis("axis", x.dim()));
}

/// Codes and scales for blocks along the rows, and then for blocks down each group of rows.
Results along_both_axes(const Call& call, const Tensor& y) {
  const bool grouped = nonempty(call, "group_index", {at::kLong}, 1, 1).defined();
  if (grouped) call.tensor("x", {}, 2);
  const std::vector<Band> groups = row_groups(call, "group_index", Grouping::kEnds, y.sym_size(0));
  Results results = mx_quantize(call, y, y.dim() - 1);
  results.append(grouped ? mx_quantize_groups(call, y, groups) : mx_quantize(call, y, y.dim() - 2));
  // All but the last result have a row for each of y's.
  for (int i = 0; i < 3; ++i) mark_ungrouped(results[i].toTensor(), groups);
  return results;
}

Results with_dual_axis(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 2, kMaxRank - 1);
  halved_shape(call, "x", x, x.dim() - 1);
  return along_both_axes(call, plain_swiglu(x.to(at::kFloat), -1, call.flag("activate_left")));
}

Results backward_with_dual_axis(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 2, kMaxRank - 1);
  const Tensor dy =
      call.shaped("y_grad", {x.scalar_type()}, {halved_shape(call, "x", x, x.dim() - 1)});
  const auto gate_first = [&](const Tensor& tensor) {
    return call.flag("activate_left") ? tensor : tensor.roll_symint(dy.sym_size(-1), -1);
  };
  const Results dx =
      invoke("npu_swiglu_backward", {dy.to(at::kFloat), gate_first(x.to(at::kFloat))});
  return along_both_axes(call, gate_first(dx[0].toTensor()));
}

const std::string kDualAxis =
    "*, Tensor? group_index=None, bool activate_left=True, str round_mode='rint', int scale_alg=1, "
    "int dst_type=24, float dst_type_max=0) -> (Tensor, Tensor, Tensor, Tensor)";
constexpr const char* kMxNotes =
    "SwiGLU is not rounded before it is quantised (inferred: upstream tests only constant inputs).";

const Operators kOperators{
    {.schema =
         "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, "
         "float alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
     .run = clipped_swiglu},
    {.schema = "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
               "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, "
               "int group_list_type=0, ScalarType? dst_type=None) -> (Tensor, Tensor)",
     .run = swiglu_quant,
     .notes = "It multiplies by `smooth_scales`, and packs int4 two to an int8. The dynamic mode "
              "returns the **reciprocal** of the usual scale, and `offsets` is a hazard there."},
    {.schema = "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
               "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
               "Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False, "
               "int quant_mode=0, int? dst_type=None, int? round_mode=None, "
               "int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, "
               "float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
     .run = dequant_swiglu_quant,
     .limits = "`weight_scale` with a float `x`; `round_mode` 3 and 4; `round_mode` 1 and 2 for "
               "codes of 8 bits, except 1 for HiFloat8",
     .notes =
         "An int32 `bias` comes before the scales, and a float one after. The static mode divides "
         "by `quant_scale`, and the dynamic mode multiplies. With `swiglu_mode=1`, the even "
         "elements are activated, whatever `activate_left` says. These are ignored, and are "
         "hazards: `quant_offset` in the dynamic mode; `clamp_limit`, `glu_alpha` and `glu_bias` "
         "with `swiglu_mode=0`; and `dst_type`, `round_mode` and `activate_dim` before the 950."},
    {.schema = "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, "
               "bool activate_left=False, int swiglu_mode=0, float clamp_limit=7.0, "
               "float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, int axis=-1, "
               "int dst_type=296, str round_mode='rint', int scale_alg=0, "
               "float max_dtype_value=0) -> (Tensor, Tensor)",
     .run = swiglu_mx_quant,
     .chips = Chips::kOnly950,
     .lacks = "group_index, group_mode",
     .notes = kMxNotes},
    {.schema = "npu_swiglu_mx_quant_with_dual_axis(Tensor x, " + kDualAxis,
     .run = with_dual_axis,
     .chips = Chips::kOnly950,
     .notes = kMxNotes},
    {.schema = "_npu_swiglu_backward_mx_quant_with_dual_axis(Tensor x, Tensor y_grad, " + kDualAxis,
     .run = backward_with_dual_axis,
     .chips = Chips::kOnly950},
};

}  // namespace
}  // namespace foothill::npu::glu::swiglu_quant_ops
