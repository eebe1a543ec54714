// An int8 convolution, as the product of its windows and its filters.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/quant_operand.h"

namespace foothill::npu::quant_conv2d_ops {
namespace {

/// The windows of a convolution, as `(N, C, out height, out width, kernel height, kernel width)`.
Tensor windows_of(const Call& call, const Tensor& input, const Tensor& weight) {
  const auto pair = [&](const char* name, std::int64_t min) {
    Integers values = call.integers(name, min, 255);
    call.require(values.size() == 2, name, " must have 2 items, but got ", values.size());
    return values;
  };
  const Integers strides = pair("strides", 1), pads = pair("pads", 0);
  const Integers dilations = pair("dilations", 1);
  const Integers sides{pads[1], pads[1], pads[0], pads[0]};
  Tensor windows = invoke("aten::constant_pad_nd", {input, sides})[0].toTensor();
  for (std::int64_t i = 0; i < 2; ++i) {
    const std::int64_t span =
        (weight.sym_size(2 + i).guard_int(__FILE__, __LINE__) - 1) * dilations[i] + 1;
    call.require(windows.sym_size(2 + i) >= span,
                 "weight must fit into the padded input, but got shapes ", weight.sym_sizes(),
                 " and ", input.sym_sizes());
    windows = windows.unfold(2 + i, span, strides[i]).slice(-1, 0, span, dilations[i]);
  }
  return windows;
}

Results quant_conv2d(const Call& call) {
  call.implemented(!c10::isFloat8Type(call.tensor("input").scalar_type()), "a float8 input");
  const Tensor input = nonempty(call, "input", {at::kChar}, 4, 4);
  const Tensor weight = nonempty(call, "weight", {at::kChar}, 4, 4);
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
  const Tensor filters = weight.flatten(1).unflatten(0, {groups, -1}).mT();
  const Results product =
      invoke("npu_quant_matmul", {patches.contiguous(), filters, call.zeros({1}, at::kFloat)},
             {{"output_dtype", at::kInt}});
  const Tensor sums = product[0].toTensor().transpose(0, 1).flatten(1);
  const Tensor y =
      (bias.defined() ? sums.add(bias) : sums).mul(unpacked_scales(call, scale)).to(at::kHalf);
  return {dense_copy(
      y.unflatten_symint(0, {input.sym_size(0), windows.sym_size(2), windows.sym_size(3)})
          .permute({0, 3, 1, 2}))};
}

const Operators kOperators{
    {.schema = "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, "
               "int[2] pads=0, int[2] dilations=1, int groups=1, int offset_x=0, "
               "str round_mode='rint', int? output_dtype=None, Tensor? bias=None, "
               "Tensor? offset=None, int? input_dtype=None, int? weight_dtype=None) -> Tensor",
     .run = quant_conv2d,
     .lacks = "offset_x, input_dtype, weight_dtype",
     .limits = "float8 operands",
     .notes = "It computes `(conv2d(input, weight) + bias) * scale`, from int8 to float16, with a "
              "packed `scale`. The place of `bias` is inferred from `npu_quant_matmul`. The limit "
              "of 255 on `strides`, `pads` and `dilations` is Foothill's choice."},
};

}  // namespace
}  // namespace foothill::npu::quant_conv2d_ops
