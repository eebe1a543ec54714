// The relatives of SwiGLU and GELU: other gates, and quantisation of the result.

#include <cmath>

#include "torch/ops/core/operator.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu::gated_activations {
namespace {

using enum Code;

/// What passes through the activation, and what multiplies it.
struct Halves {
  Tensor gate;
  Tensor linear;
};

c10::SymDimVector halved_shape(const Call& call, const char* name, std::int64_t dim) {
  c10::SymDimVector shape(call.tensor(name).sym_sizes());
  TORCH_CHECK(shape[dim] > 0 && shape[dim] % 2 == 0, call.op(), ": ", name, " must have an even ",
              "size above 0 along dim ", dim, ", but got shape ", c10::SymIntArrayRef(shape));
  shape[dim] /= 2;
  return shape;
}

Halves halves_of(const Tensor& x, std::int64_t dim, bool gate_first) {
  const Tensors parts = x.chunk(2, dim);
  return {parts[gate_first ? 0 : 1], parts[gate_first ? 1 : 0]};
}

/// Upstream alternates the elements of all dimensions from `dim` on, and not the slices of `dim`.
Halves alternate_of(const Tensor& x, std::int64_t dim, c10::SymIntArrayRef halved) {
  const Tensor pairs = x.flatten(dim).unflatten(-1, {-1, 2});
  return {pairs.select(-1, 0).reshape_symint(halved), pairs.select(-1, 1).reshape_symint(halved)};
}

struct Clipping {
  double limit;
  double alpha;
  double bias;

  Tensor operator()(const Halves& x) const {
    const Tensor gate = x.gate.clamp_max(limit).contiguous();
    return gate.mul_(gate.mul(alpha).sigmoid_()).mul_(x.linear.clamp(-limit, limit).add_(bias));
  }
};

Tensor plain_swiglu(const Tensor& x, std::int64_t dim, bool gate_first) {
  if (gate_first && x.sym_numel() > 0) return invoke("npu_swiglu", {x, dim})[0].toTensor();
  const auto [gate, linear] = halves_of(x, dim, gate_first);
  return invoke("aten::silu", {gate})[0].toTensor().mul_(linear).contiguous();
}

/// The SwiGLU that `swiglu_mode` selects, of float32 values with the shape of the call's x.
Tensor swiglu_by_mode(const Call& call, const Tensor& x, std::int64_t dim, std::int64_t mode) {
  const c10::SymDimVector halved = halved_shape(call, "x", dim);
  const Clipping clipped{call.real("clamp_limit"), call.real("glu_alpha"), call.real("glu_bias")};
  call.require(std::isfinite(clipped.limit) && clipped.limit > 0,
               "clamp_limit should be positive finite, but got ", clipped.limit);
  call.require(std::isfinite(clipped.alpha) && std::isfinite(clipped.bias),
               "glu_alpha and glu_bias should be finite, but got ", clipped.alpha, " and ",
               clipped.bias);
  const bool gate_first = call.flag("activate_left");
  if (mode == 0) return plain_swiglu(x, dim, gate_first);
  return clipped(mode == 1 ? alternate_of(x, dim, halved) : halves_of(x, dim, gate_first));
}

/// Upstream leaves the rows that no group holds uninitialised.
void mark_ungrouped(const Tensor& rows, const std::vector<Band>& groups) {
  if (groups.empty()) return;
  const std::int64_t end = groups.back().first + groups.back().count;
  if (end < rows.size(0)) mark_unwritten(rows.slice(0, end));
}

c10::SymInt group_count(const Call& call, Dtypes dtypes) {
  const Tensor list = call.tensor("group_index", dtypes, 1);
  call.check_not_empty("group_index", list);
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

/// Updates each group of rows in place with its own factors, if there are any.
void apply(Tensor& (Tensor::*update)(const Tensor&) const, const Tensor& rows,
           const std::vector<Band>& groups, const Tensor& factors) {
  if (!factors.defined()) return;
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    if (groups[i].count > 0) (rows_in(rows, groups[i]).*update)(factors[i]);
  }
}

void shift(const Tensor& rows, const std::vector<Band>& groups, const Tensor& offsets) {
  if (!offsets.defined()) return;
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) rows_in(rows, groups[i]).add_(offsets[i]);
}

c10::SymIntArrayRef rows_shape(const Tensor& x) { return x.sym_sizes().slice(0, x.dim() - 1); }

Results clipped_swiglu(const Call& call) {
  const Tensor x = call.tensor("x", kFloats);
  call.tensor("x", {}, 2, 8);
  const std::int64_t dim = call.axis("dim", x.dim());
  const c10::SymDimVector halved = halved_shape(call, "x", dim);
  group_count(call, {at::kLong});
  c10::SymInt rows = 1;
  for (std::int64_t i = 0; i < dim; ++i) rows *= x.sym_size(i);
  const std::vector<Band> groups = row_groups(call, "group_index", Grouping::kSizes, rows);

  const Clipping clipped{call.real("limit"), call.real("alpha"), call.real("bias")};
  const Tensor wide = x.to(at::kFloat);
  const Tensor y = clipped(call.flag("interleaved") ? alternate_of(wide, dim, halved)
                                                    : halves_of(wide, dim, /*gate_first=*/true));
  mark_ungrouped(y.unsqueeze(0).flatten(0, dim), groups);
  return {y.to(x.scalar_type())};
}

Results swiglu_quant(const Call& call) {
  const Tensor x = call.tensor("x", kFloats);
  call.tensor("x", {}, 2, 8);
  c10::SymDimVector shape = halved_shape(call, "x", x.dim() - 1);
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
  apply(&Tensor::mul_, rows, groups, smooth);
  // Unlike its siblings, this operator returns what it multiplies by.
  const Tensor scale = dynamic ? y.abs().amax(-1).reciprocal_().mul_(traits(code).largest)
                               : mark_unwritten(call.empty(rows_shape(y), at::kFloat));
  if (dynamic) {
    report_ignored(call, "offsets", "in the dynamic mode");
    y.mul_(scale.unsqueeze(-1));
  } else {
    shift(rows, groups, offsets);
  }
  mark_ungrouped(scale.flatten(), groups);
  if (code == kInt4) shape.back() /= 2;
  const Tensor codes = call.empty(shape, at::kChar);
  encode_into(codes, y, code);
  mark_ungrouped(codes.flatten(0, -2), groups);
  return {codes, scale};
}

/// The call's x as float32, with its scales and bias applied.
Tensor dequantized(const Call& call, const c10::SymInt& count, const std::vector<Band>& groups,
                   bool on_950) {
  const Tensor x = call.tensor("x");
  const Tensor weight_scale = by_group(call, "weight_scale", {at::kFloat}, count, x.sym_size(-1));
  if (x.scalar_type() != at::kInt) {
    call.require(!call.given("activation_scale") && !call.given("bias"),
                 "activation_scale and bias must be None unless x is int32");
    call.require<c10::NotImplementedError>(!weight_scale.defined(),
                                           "weight_scale is not implemented unless x is int32");
    return x.to(at::kFloat);
  }
  call.require(!call.given("bias") || !call.given("group_index"),
               "bias must be None when group_index is given");
  if (!on_950) call.tensor("bias", {at::kInt});
  const Tensor bias =
      by_group(call, "bias", {at::kInt, at::kFloat, at::kHalf, at::kBFloat16}, 1, x.sym_size(-1));
  const bool bias_first = bias.defined() && bias.scalar_type() == at::kInt;
  Tensor wide = (bias_first ? x.add(bias) : x).to(at::kFloat).contiguous();
  const Tensor rows = wide.flatten(0, -2);
  c10::SymDimVector column(rows_shape(x));
  column.emplace_back(1);
  const Tensor by_row =
      call.shaped("activation_scale", {at::kFloat},
                  {column, rows_shape(x), {rows.sym_size(0)}, {rows.sym_size(0), 1}});
  apply(&Tensor::mul_, rows, groups, weight_scale);
  if (by_row.defined()) rows.mul_(by_row.flatten().unsqueeze(1));
  if (bias.defined() && !bias_first) rows.add_(bias);
  return wide;
}

Rounding numbered_rounding(const Call& call, Code code) {
  const std::int64_t mode = call.given("round_mode") ? call.integer("round_mode", 0, 4) : 0;
  if (mode == 0 || (mode == 1 && code == kHiFloat8)) return Rounding::kNearestEven;
  TORCH_CHECK_NOT_IMPLEMENTED(mode <= 2 && traits(code).bits == 4, call.op(), ": round_mode ", mode,
                              " is not implemented for ", element_type(code).name);
  return mode == 1 ? Rounding::kNearestAway : Rounding::kDown;
}

/// Earlier chips take int8, rounding to even and the last dimension, whatever these say.
void report_950_options(const Call& call, std::int64_t rank) {
  const auto report_unless = [&](const char* name, std::initializer_list<std::int64_t> usual) {
    if (call.given(name) && std::ranges::count(usual, call.integer(name)) == 0) {
      report_ignored(call, name, "before the Ascend 950");
    }
  };
  const auto type = call.given("dst_type") ? element_type(call.integer("dst_type")) : std::nullopt;
  if (!type || type->code != kInt8) report_unless("dst_type", {});
  report_unless("round_mode", {0});
  report_unless("activate_dim", {-1, rank - 1});
}

Results dequant_swiglu_quant(const Call& call) {
  const Tensor x = call.tensor("x", {at::kInt, at::kHalf, at::kBFloat16});
  call.tensor("x", {}, 2, 8);
  const bool dynamic = call.mode("quant_mode", {0, 1}) == 1;
  const std::int64_t mode = call.mode("swiglu_mode", {0, 1, 2});
  const bool on_950 = is_chip(Generation::k950);
  if (!on_950) report_950_options(call, x.dim());
  const Code code =
      on_950 ? code_argument(call, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8, kE2M1, kE1M2})
             : kInt8;
  const Rounding rounding = on_950 ? numbered_rounding(call, code) : Rounding::kNearestEven;
  const std::int64_t dim =
      on_950 && call.given("activate_dim") ? call.axis("activate_dim", x.dim()) : x.dim() - 1;

  const c10::SymInt width = halved_shape(call, "x", dim).back();
  const c10::SymInt count = group_count(call, {at::kLong});
  if (call.given("group_index")) {
    call.require(dim == x.dim() - 1,
                 "group_index must be None unless activate_dim is the last dimension");
    call.require(
        on_950 || (width <= 10496 && width % 64 == 0), "with group_index, ",
        "half the last dimension of x must be a multiple of 64 up to 10496, but got shape ",
        x.sym_sizes());
  }
  if (!dynamic) call.tensor("quant_scale", {at::kFloat});
  const Tensor quant_scale = by_group(call, "quant_scale", kFloats, count, width);
  const Tensor quant_offset = by_group(call, "quant_offset", kFloats, count, width);
  const auto groups_in = [&](const Tensor& tensor) {
    return row_groups(call, "group_index", Grouping::kSizes, tensor.flatten(0, -2).sym_size(0));
  };

  const Tensor y = swiglu_by_mode(call, dequantized(call, count, groups_in(x), on_950), dim, mode);
  const Tensor rows = y.flatten(0, -2);
  const std::vector<Band> groups = groups_in(y);
  Tensor codes, scale;
  if (dynamic) {
    report_ignored(call, "quant_offset", "in the dynamic mode");
    apply(&Tensor::mul_, rows, groups, quant_scale);
    std::tie(codes, scale) = encoded_by_row(call, y, code, traits(code).largest, rounding);
    mark_ungrouped(scale.flatten(), groups);
  } else {
    apply(&Tensor::div_, rows, groups, quant_scale);
    shift(rows, groups, quant_offset);
    codes = encoded(call, y, code, rounding);
    scale = mark_unwritten(call.empty(rows_shape(y), at::kFloat));
  }
  mark_ungrouped(codes.flatten(0, -2), groups);
  return {codes, scale};
}

Tensor checked_mx_input(const Call& call) {
  code_argument(call, "dst_type", {kE4M3, kE5M2, kE2M1, kE1M2});
  call.tensor("x", {}, 2, 7);
  return call.tensor("x", kHalves).to(at::kFloat);
}

Results swiglu_mx_quant(const Call& call) {
  const Tensor x = checked_mx_input(call);
  const Tensor y =
      swiglu_by_mode(call, x, call.axis("activate_dim", x.dim()), call.mode("swiglu_mode", {0, 1}));
  return invoke("npu_dynamic_mx_quant", {y},
                {{"axis", call.axis("axis", x.dim())},
                 {"round_mode", call["round_mode"]},
                 {"dst_type", call["dst_type"]},
                 {"scale_alg", call["scale_alg"]},
                 {"dst_type_max", call["max_dtype_value"]}});
}

/// Codes and scales for blocks along the rows, and then for blocks down each group of rows.
Results along_both_axes(const Call& call, const Tensor& y) {
  const auto quantize = [&](const char* name, std::initializer_list<c10::IValue> positional) {
    return invoke(name, positional,
                  {{"round_mode", call["round_mode"]},
                   {"dst_type", call["dst_type"]},
                   {"scale_alg", call["scale_alg"]},
                   {"dst_type_max", call["dst_type_max"]}});
  };
  if (!call.given("group_index")) return quantize("npu::npu_dynamic_mx_quant_with_dual_axis", {y});
  group_count(call, {at::kLong});
  call.tensor("x", {}, 2, 2);
  const std::vector<Band> groups = row_groups(call, "group_index", Grouping::kEnds, y.sym_size(0));
  // Rows of zeros change no scale, so they can join the last group.
  if (!groups.empty()) y.slice(0, groups.back().first + groups.back().count).zero_();
  const Tensor ends = call.tensor("group_index").to(at::kInt);
  if (call.has_values()) ends[-1].fill_(y.size(0));
  const Results across = quantize("npu::npu_dynamic_mx_quant", {y});
  const Results down = quantize("npu::npu_grouped_dynamic_mx_quant", {y, ends});
  for (const c10::IValue& by_row : {across[0], across[1], down[0]}) {
    mark_ungrouped(by_row.toTensor(), groups);
  }
  return {across[0], across[1], down[0], down[1]};
}

Results swiglu_mx_quant_with_dual_axis(const Call& call) {
  const Tensor x = checked_mx_input(call);
  halved_shape(call, "x", x.dim() - 1);
  return along_both_axes(call, plain_swiglu(x, -1, call.flag("activate_left")));
}

Results swiglu_backward_mx_quant_with_dual_axis(const Call& call) {
  const Tensor x = checked_mx_input(call);
  const Tensor dy = call.shaped("y_grad", {call.tensor("x").scalar_type()},
                                {halved_shape(call, "x", x.dim() - 1)});
  const auto gate_first = [&](const Tensor& tensor) {
    return call.flag("activate_left") ? tensor : tensor.roll_symint(dy.sym_size(-1), -1);
  };
  const Results dx = invoke("npu_swiglu_backward", {dy.to(at::kFloat), gate_first(x)});
  return along_both_axes(call, gate_first(dx[0].toTensor()));
}

Tensor gelu_of(const Tensor& x, std::string_view form) {
  return invoke("npu_gelu", {x}, {{"approximate", form}})[0].toTensor();
}

std::string_view numbered_gelu(const Call& call) {
  return call.mode("approximate", {0, 1}) == 0 ? "none" : "tanh";
}

std::int64_t checked_geglu_dim(const Call& call) {
  call.tensor("self", {}, 1, 8);
  const std::int64_t dim = call.axis("dim", call.tensor("self", kFloats).dim());
  halved_shape(call, "self", dim);
  return dim;
}

Results geglu(const Call& call) {
  const std::int64_t dim = checked_geglu_dim(call);
  const Tensor self = call.tensor("self");
  const auto [gate, linear] = halves_of(self.to(at::kFloat), dim, call.flag("activate_left"));
  const Tensor activated = gelu_of(gate, numbered_gelu(call));
  return {activated.mul(linear).to(self.scalar_type()).contiguous(),
          activated.to(self.scalar_type(), false, /*copy=*/true)};
}

Results geglu_grad(const Call& call) {
  const std::int64_t dim = checked_geglu_dim(call);
  const Tensor self = call.tensor("self");
  const auto half_sized = [&](const char* name) {
    return call.shaped(name, {self.scalar_type()}, {halved_shape(call, "self", dim)})
        .to(at::kFloat);
  };
  const Tensor dy = half_sized("grad_output");
  const Halves x = halves_of(self.to(at::kFloat), dim, call.flag("activate_left"));
  const Tensor dx = call.empty(self.sym_sizes(), self.scalar_type());
  const Halves gradients = halves_of(dx, dim, call.flag("activate_left"));
  gradients.linear.copy_(dy.mul(half_sized("gelu")));
  gradients.gate.copy_(invoke("npu_gelu_backward", {dy.mul(x.linear), x.gate},
                              {{"approximate", numbered_gelu(call)}})[0]
                           .toTensor());
  return {dx};
}

Results gelu_mul(const Call& call) {
  const Tensor input = call.tensor("input", kFloats);
  call.tensor("input", {}, 2, 8);
  halved_shape(call, "input", input.dim() - 1);
  call.require(input.sym_size(-1) <= 1024 && input.sym_numel() <= input.sym_size(-1) * 200000,
               "input must have at most 200000 rows of at most 1024 elements, but got ", "shape ",
               input.sym_sizes());
  const auto [gate, linear] = halves_of(input.to(at::kFloat), -1, /*gate_first=*/true);
  return {gelu_of(gate, call.word("approximate", {"none", "tanh"}))
              .mul_(linear)
              .to(input.scalar_type())};
}

Results gelu_quant(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  const Tensor self = call.tensor("self", kFloats);
  call.tensor("self", {}, 1, 8);
  const bool dynamic = call.word("quant_mode", {"dynamic", "static"}) == "dynamic";
  const Code code = code_argument(call, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8});
  check_round_mode(call, call["round_mode"].toStringView(), code);
  const Tensor scale = call.shaped("input_scale", kFloats, {{self.sym_size(-1)}, {1}});
  const Tensor offset = call.shaped("input_offset", kFloats, {{self.sym_size(-1)}, {1}});
  if (!dynamic) call.needed("input_scale");

  const Tensor y = gelu_of(self.to(at::kFloat), call.word("approximate", {"none", "tanh"}));
  if (scale.defined()) y.mul_(scale);
  if (dynamic) {
    report_ignored(call, "input_offset", "in the dynamic mode");
    const auto [codes, scales] = encoded_by_row(call, y, code, traits(code).largest);
    return {codes, scales};
  }
  if (offset.defined()) y.add_(offset);
  return {encoded(call, y, code), Tensor()};
}

const Operators kOperators{
    {.schema = "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float "
               "alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
     .run = clipped_swiglu},
    {.schema = "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
               "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, int "
               "group_list_type=0, ScalarType? dst_type=None) -> (Tensor, Tensor)",
     .run = swiglu_quant},
    {.schema =
         "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? "
         "activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, Tensor? "
         "quant_offset=None, Tensor? group_index=None, bool activate_left=False, int quant_mode=0, "
         "int? dst_type=None, int? round_mode=None, int? activate_dim=None, int swiglu_mode=0, "
         "float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
     .run = dequant_swiglu_quant,
     .limits = "weight_scale with a float x; round_mode 3 and 4, and 1 and 2 but for float4"},
    {.schema =
         "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool "
         "activate_left=False, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, "
         "float glu_bias=1.0, int group_mode=0, int axis=-1, int dst_type=296, str "
         "round_mode='rint', int scale_alg=0, float max_dtype_value=0) -> (Tensor, Tensor)",
     .run = swiglu_mx_quant,
     .lacks = "group_index, group_mode"},
    {.schema = "npu_swiglu_mx_quant_with_dual_axis(Tensor x, *, Tensor? group_index=None, bool "
               "activate_left=True, str round_mode='rint', int scale_alg=1, int dst_type=24, float "
               "dst_type_max=0) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = swiglu_mx_quant_with_dual_axis},
    {.schema = "_npu_swiglu_backward_mx_quant_with_dual_axis(Tensor x, Tensor y_grad, *, Tensor? "
               "group_index=None, bool activate_left=True, str round_mode='rint', int scale_alg=1, "
               "int dst_type=24, float dst_type_max=0) -> (Tensor, Tensor, Tensor, Tensor)",
     .run = swiglu_backward_mx_quant_with_dual_axis},
    {.schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> "
               "(Tensor, Tensor)",
     .run = geglu,
     .gradient = Autodiff{.statistics = {1}}},
    {.schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int "
               "approximate=1, bool activate_left=False) -> Tensor",
     .run = geglu_grad},
    {.schema = "npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor", .run = gelu_mul},
    {.schema = "npu_gelu_quant(Tensor self, *, Tensor? input_scale=None, Tensor? "
               "input_offset=None, str approximate='none', str quant_mode='dynamic', int? "
               "dst_type=None, str round_mode='rint') -> (Tensor, Tensor)",
     .run = gelu_quant,
     .limits = "round_mode 'hybrid'"},
};

}  // namespace
}  // namespace foothill::npu::gated_activations
