// Matmuls fused with what follows them, and the convolution that is one.

#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/matrix_stack.h"
#include "torch/ops/quant/composed_quant.h"

namespace foothill::npu::fused_matmuls {
namespace {

using enum Code;

/// The exact int32 product of int8 matrices, or of stacks of them.
Tensor integer_product(const Call& call, const Tensor& left, const Tensor& right) {
  const Tensor unused_scale = call.zeros({1}, at::kFloat);
  return invoke("npu_quant_matmul", {left, right, unused_scale}, {{"output_dtype", at::kInt}})[0]
      .toTensor();
}

Results fused_matmul(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  const std::string_view step =
      call.word("fused_op_type", {"", "add", "mul", "gelu_erf", "gelu_tanh", "16cast32"});
  const Tensor x1 = call.tensor("x1", step == "16cast32" ? kHalves : kFloats);
  const Tensor x2 = call.tensor("x2", {x1.scalar_type()});
  call.tensor("x1", {}, 2, 6);
  call.tensor("x2", {}, 2, 6);
  call.require(x1.sym_size(-1) == x2.sym_size(-2), "The k of x1 and x2 should be ",
               "equal, but got shapes ", x1.sym_sizes(), " and ", x2.sym_sizes());
  const c10::SymInt n = x2.sym_size(-1);
  const c10::SymDimVector shape = product_shape(call, x1, x2, x1.sym_size(-2), n);
  const Tensor bias = call.shaped("bias", kFloats, {{n}, {1, n}});
  const bool binary = step == "add" || step == "mul";
  call.require(binary == call.given("x3"), "x3 must be ", binary ? "a tensor" : "None",
               " when fused_op_type is '", step, "'");
  const Tensor x3 = call.shaped("x3", {x1.scalar_type()}, {shape, {x1.sym_size(-2), n}});

  const c10::ScalarType dtype = step == "16cast32" ? at::kFloat : x1.scalar_type();
  const c10::ScalarType working = bias.defined() ? at::kFloat : dtype;
  Tensor y = x1.to(working).matmul(x2.to(working)).contiguous();
  if (bias.defined()) y = y.add_(bias).to(dtype);
  if (binary) return {step == "add" ? y.add_(x3) : y.mul_(x3)};
  if (!step.starts_with("gelu")) return {y};
  return invoke("npu_gelu", {y}, {{"approximate", step == "gelu_erf" ? "none" : "tanh"}});
}

Results quant_matmul_reduce_sum(const Call& call) {
  const Tensor x1 = call.tensor("x1", {at::kChar}, 3);
  const c10::SymInt n = call.tensor("x2", {at::kChar}, 3).sym_size(2);
  const Tensor x2 = call.shaped("x2", {}, {{x1.sym_size(0), x1.sym_size(2), n}});
  check_nz(call, "x2");
  for (const char* name : {"x1", "x2", "x1_scale", "x2_scale"})
    call.check_not_empty(name, call.needed(name));
  const Tensor by_row = call.shaped("x1_scale", {at::kFloat}, {x1.sym_sizes().slice(0, 2)});
  const Tensor by_column = call.shaped("x2_scale", {at::kBFloat16}, {{n}});
  const Tensor sums = integer_product(call, x1, x2).mul(by_row.unsqueeze(2)).sum(0);
  return {sums.mul_(by_column).to(at::kBFloat16)};
}

/// What the 8-bit floats `name` hold, which `named_by` may say.
Code float8_code(const Call& call, const char* name, const char* named_by) {
  const Tensor x = call.tensor(name);
  const std::int64_t dtype =
      call.given(named_by) ? call.integer(named_by) : static_cast<std::int64_t>(x.scalar_type());
  return checked_code(call, name, dtype, {kE4M3, kE5M2, kHiFloat8});
}

Tensor scaled_product(const Call& call) {
  const Tensor x1 = call.tensor("x1", {}, 2);
  const Tensor x2 = call.tensor("x2", {}, 2);
  const Tensor x1_scale = call.needed("x1_scale");
  if (float8_code(call, "x1", "x1_dtype") == kHiFloat8) {
    for (const char* name : {"x1_scale", "x2_scale"}) call.shaped(name, {at::kFloat}, {{1}});
  } else {
    for (const char* name : {"x1_scale", "x2_scale"}) call.tensor(name, {}, 3, 3);
  }
  call.shaped("self", {at::kFloat}, {{x1.sym_size(0), x2.sym_size(1)}});
  return invoke("npu_quant_matmul", {x1, x2, call.tensor("x2_scale")},
                {{"pertoken_scale", x1_scale},
                 {"output_dtype", at::kFloat},
                 {"x1_dtype", call["x1_dtype"]},
                 {"x2_dtype", call["x2_dtype"]},
                 {"pertoken_scale_dtype", call["x1_scale_dtype"]},
                 {"scale_dtype", call["x2_scale_dtype"]},
                 {"group_sizes", call["group_sizes"]}})[0]
      .toTensor();
}

Results add_quant_matmul(const Call& call) {
  return {scaled_product(call).add_(call.tensor("self"))};
}

Results add_quant_matmul_in_place(const Call& call) {
  call.tensor("self").add_(scaled_product(call));
  return {};
}

/// Whether the permutation `name` is `other`. It must be that or `usual`.
bool is_permuted(const Call& call, const char* name, const Integers& usual, const Integers& other) {
  const Integers given = call.given(name) ? call.integers(name) : usual;
  TORCH_CHECK(given == usual || given == other, call.op(), ": ", name, " must be ",
              c10::IntArrayRef(usual),
              usual == other ? "" : c10::str(" or ", c10::IntArrayRef(other)), ", but got ",
              c10::IntArrayRef(given));
  return given != usual;
}

Results transpose_quant_batchmatmul(const Call& call) {
  const Code code = float8_code(call, "x1", "x1_dtype");
  call.require(!call.given("bias"), "bias must be None");
  if (call.given("batch_split_factor")) call.mode("batch_split_factor", {1});
  for (const char* name : {"perm_x1", "perm_y"}) is_permuted(call, name, {1, 0, 2}, {1, 0, 2});
  const bool transposed = is_permuted(call, "perm_x2", {0, 1, 2}, {0, 2, 1});
  const Tensor x1 = dense_copy(call.tensor("x1", {}, 3).transpose(0, 1));
  const Tensor x2 = transposed ? dense_copy(call.tensor("x2", {}, 3).mT())
                               : call.tensor("x2", {}, 3).contiguous();
  const c10::SymInt batch = x1.sym_size(0);
  const c10::SymInt m = x1.sym_size(1);
  const c10::SymInt k = x1.sym_size(2);
  const c10::SymInt n = x2.sym_size(2);
  call.check_shape("x2, after perm_x2,", x2, {{batch, k, n}});
  const bool to_hifloat8 =
      element_type(call.integer("dtype")).value_or(ElementType{}).code == kHiFloat8;
  const c10::ScalarType dtype =
      to_hifloat8 ? at::kFloat : checked_dtype(call, "dtype", call.integer("dtype"), kHalves);

  Tensor left;
  Tensor right = call.needed("x2_scale");
  if (right.dim() == 4) {
    for (const char* name : {"x1", "x2"}) call.tensor(name, {at::kFloat8_e4m3fn});
    call.require(k % 64 == 0, "MX scales need a k that is a multiple of 64, but got ", k);
    call.needed("x1_scale");
    left = dense_copy(
        call.shaped("x1_scale", {at::kFloat8_e8m0fnu}, {{m, batch, k / 64, 2}}).transpose(0, 1));
    right = dense_copy(transposed ? right.transpose(1, 2) : right);
    call.check_tensor("x2_scale", right, {at::kFloat8_e8m0fnu});
    call.check_shape("x2_scale, after perm_x2,", right, {{batch, k / 64, n, 2}});
  } else {
    const auto floats = [&](const char* name, const c10::SymInt& size) {
      const Tensor scale = call.shaped(name, {at::kFloat, at::kLong}, {{size}});
      if (!scale.defined()) return call.zeros({1}, at::kFloat).add_(1);
      return scale.is_floating_point() ? scale : scales_in_words(scale);
    };
    if (code != kHiFloat8) {
      call.needed("x1_scale");
      TORCH_CHECK(k == 512 && n == 128 && !transposed, call.op(),
                  ": scales for each row and column ",
                  "need k = 512, n = 128 and perm_x2 [0, 1, 2], but got x2 of shape ",
                  call.tensor("x2").sym_sizes());
    }
    left = floats("x1_scale", code == kHiFloat8 ? 1 : m);
    right = floats("x2_scale", n);
  }
  const Results product = invoke("npu_quant_matmul", {x1, x2, right},
                                 {{"pertoken_scale", left},
                                  {"output_dtype", dtype},
                                  {"x1_dtype", call["x1_dtype"]},
                                  {"x2_dtype", call["x2_dtype"]},
                                  {"group_sizes", call["group_sizes"]}});
  const Tensor y = dense_copy(product[0].toTensor().transpose(0, 1));
  return {to_hifloat8 ? encoded(call, y, kHiFloat8) : y};
}

/// The windows of a convolution, as `(N, C, out height, out width, kernel height, kernel width)`.
Tensor windows_of(const Call& call, const Tensor& input, const Tensor& weight) {
  const auto pair = [&](const char* name, std::int64_t least) {
    Integers values = call.integers(name, least, 255);
    call.require(values.size() == 2, name, " must have 2 items, but got ", values.size());
    return values;
  };
  const Integers strides = pair("strides", 1);
  const Integers pads = pair("pads", 0);
  const Integers dilations = pair("dilations", 1);
  Tensor windows =
      invoke("aten::constant_pad_nd", {input, Integers{pads[1], pads[1], pads[0], pads[0]}})[0]
          .toTensor();
  for (std::int64_t i = 0; i < 2; ++i) {
    const std::int64_t span =
        (weight.sym_size(2 + i).guard_int(__FILE__, __LINE__) - 1) * dilations[i] + 1;
    call.require(windows.sym_size(2 + i) >= span, "weight must fit into the padded ",
                 "input, but got shapes ", weight.sym_sizes(), " and ", input.sym_sizes());
    windows = windows.unfold(2 + i, span, strides[i]).slice(-1, 0, span, dilations[i]);
  }
  return windows;
}

Results quant_conv2d(const Call& call) {
  call.implemented(!c10::isFloat8Type(call.tensor("input").scalar_type()), "a float8 input");
  const Tensor input = call.tensor("input", {at::kChar}, 4);
  const Tensor weight = call.tensor("weight", {at::kChar}, 4);
  for (const char* name : {"input", "weight"}) call.check_not_empty(name, call.tensor(name));
  const std::int64_t groups = call.integer("groups", 1, kMaxLastDimension);
  const c10::SymInt channels = weight.sym_size(0);
  call.require(channels % groups == 0 && input.sym_size(1) == weight.sym_size(1) * groups,
               "the channels of input and weight do not make ", groups, " groups: got shapes ",
               input.sym_sizes(), " and ", weight.sym_sizes());
  call.require(!call.given("offset"), "offset must be None");
  call.word("round_mode", {"rint"});
  checked_dtype(call, "output_dtype", call.integer("output_dtype"), {at::kHalf});
  const Tensor scale = call.shaped("scale", {at::kLong, at::kUInt64}, {{channels}});
  const Tensor bias = call.shaped("bias", {at::kInt}, {{channels}});

  // Each group is a matrix with a row for each position of the result.
  const Tensor windows = windows_of(call, input, weight);
  const Tensor patches =
      windows.unflatten(1, {groups, -1}).permute({1, 0, 3, 4, 2, 5, 6}).flatten(4).flatten(1, 3);
  const Tensor sums =
      integer_product(call, patches.contiguous(), weight.flatten(1).unflatten(0, {groups, -1}).mT())
          .transpose(0, 1)
          .flatten(1);
  const Tensor y =
      (bias.defined() ? sums.add(bias) : sums).mul(scales_in_words(scale)).to(at::kHalf);
  return {dense_copy(
      y.unflatten_symint(0, {input.sym_size(0), windows.sym_size(2), windows.sym_size(3)})
          .permute({0, 3, 1, 2}))};
}

const Operators kOperators{
    {.schema = "npu_fused_matmul(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? x3=None, str "
               "fused_op_type='') -> Tensor",
     .run = fused_matmul},
    {.schema = "npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None, "
               "Tensor? x2_scale=None) -> Tensor",
     .run = quant_matmul_reduce_sum},
    {.schema = "npu_add_quant_matmul(Tensor self, Tensor x1, Tensor x2, Tensor x2_scale, *, "
               "Tensor? x1_scale=None, int[]? group_sizes=None, int? x1_dtype=None, int? "
               "x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor",
     .run = add_quant_matmul,
     .tuned = true},
    {.schema = "npu_add_quant_matmul_(Tensor(a!) self, Tensor x1, Tensor x2, Tensor x2_scale, *, "
               "Tensor? x1_scale=None, int[]? group_sizes=None, int? x1_dtype=None, int? "
               "x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor(a!)",
     .run = add_quant_matmul_in_place,
     .tuned = true},
    {.schema = "npu_transpose_quant_batchmatmul(Tensor x1, Tensor x2, int dtype, *, Tensor? "
               "bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int[]? group_sizes=None, "
               "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? "
               "batch_split_factor=1, int? x1_dtype=None, int? x2_dtype=None) -> Tensor",
     .run = transpose_quant_batchmatmul,
     .tuned = true},
    {.schema = "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, "
               "int[2] pads=0, int[2] dilations=1, int groups=1, int offset_x=0, str "
               "round_mode='rint', int? output_dtype=None, Tensor? bias=None, Tensor? offset=None, "
               "int? input_dtype=None, int? weight_dtype=None) -> Tensor",
     .run = quant_conv2d,
     .lacks = "offset_x, input_dtype, weight_dtype",
     .limits = "float8 operands"},
};

}  // namespace
}  // namespace foothill::npu::fused_matmuls
