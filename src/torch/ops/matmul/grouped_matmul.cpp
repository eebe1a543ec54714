// npu_grouped_matmul: which dtypes, factors and group lists go together.

#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::grouped_matmul {
namespace {

constexpr const char* kOp = "npu_grouped_matmul";

enum class Arithmetic : std::uint8_t { kFloat, kInteger, kScaledWeights };

bool is_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat;
}

/// An optional integer, which the overload for lists may lack.
std::int64_t integer_or_zero(const Call& call, const char* argument) {
  return call.given(argument) ? call.integer(argument) : 0;
}

Tensors checked_list(const Call& call, const char* argument) {
  constexpr std::size_t kMostTensors = 128;
  Tensors list = call.tensors(argument);
  TORCH_CHECK(list.size() <= kMostTensors, kOp, ": ", argument, " may hold at most ", kMostTensors,
              " tensors, but got ", list.size());
  return list;
}

std::optional<ActivationKind> checked_activation(std::int64_t act_type) {
  switch (act_type) {
    case 0:
      return std::nullopt;
    case 1:
      return ActivationKind::kRelu;
    case 2:
      return ActivationKind::kGeluTanh;
    case 4:
      return ActivationKind::kFastGelu;
    case 5:
      return ActivationKind::kSilu;
    default:
      TORCH_CHECK(false, kOp, ": act_type must be 0, 1, 2, 4 or 5, but got ", act_type);
  }
}

void read_groups(const Call& call, GroupedProduct& product) {
  const std::int64_t group_type = integer_or_zero(call, "group_type");
  const std::int64_t form = integer_or_zero(call, "group_list_type");
  const bool listed = call.given("group_list");
  if (!call.has("x_dtype")) {  // The overload for lists.
    TORCH_CHECK(
        product.per_token_scale.empty() && group_type <= 0 && form == 0 && !product.activation, kOp,
        ": per_token_scale, group_type 2, group_list_type and act_type need group_list as a ",
        "tensor, but got a list");
    if (listed) product.set_group_list(call.integers("group_list"), ListForm::kEnds);
    return;
  }
  TORCH_CHECK(call.given("group_type"), kOp,
              ": Requires manual passing group_type, current is None.");
  TORCH_CHECK(group_type == -1 || group_type == 0 || group_type == 2, kOp,
              ": The group type must be -1, 0 or 2, but now is [", group_type, "]");
  TORCH_CHECK(form >= 0 && form <= 2, kOp, ": group_list_type must be 0, 1 or 2, but got ", form);
  TORCH_CHECK(group_type != -1 || (!listed && !product.joins_outputs), kOp,
              ": group_type -1 needs split_item 0 or 1 and no group_list");
  product.along_k = group_type == 2 && (listed || product.joins_outputs);
  if (listed) product.read_group_list(call, static_cast<ListForm>(form));
}

GroupedProduct read_product(const Call& call) {
  TORCH_CHECK(call.given("x") && call.given("weight"), kOp,
              ": Invalid inputs: neither x nor weight could be empty.");
  for (const char* reserved :
       {"activation_input", "activation_quant_scale", "activation_quant_offset"}) {
    TORCH_CHECK(!call.given(reserved), kOp, ": ", reserved, " must be None on every chip");
  }
  const std::int64_t split_item = integer_or_zero(call, "split_item");
  TORCH_CHECK(split_item >= 0 && split_item <= 3, kOp, ": Invalid value of split_item [",
              split_item, "], which should only be one of 0/1/2/3.");
  GroupedProduct product{.x = checked_list(call, "x"),
                         .weight = checked_list(call, "weight"),
                         .bias = checked_list(call, "bias"),
                         .scale = checked_list(call, "scale"),
                         .offset = checked_list(call, "offset"),
                         .antiquant_scale = checked_list(call, "antiquant_scale"),
                         .antiquant_offset = checked_list(call, "antiquant_offset"),
                         .per_token_scale = checked_list(call, "per_token_scale"),
                         .joins_outputs = split_item >= 2,
                         .activation = checked_activation(integer_or_zero(call, "act_type"))};
  read_groups(call, product);
  return product;
}

Arithmetic checked_arithmetic(const GroupedProduct& product) {
  const c10::ScalarType x = product.x[0].scalar_type();
  const c10::ScalarType weight = product.weight[0].scalar_type();
  const bool integer_weight = weight == at::kChar || weight == at::kInt;
  if (x == weight && is_float(x)) return Arithmetic::kFloat;
  if (integer_weight && (x == weight || x == at::kChar)) return Arithmetic::kInteger;
  TORCH_CHECK(integer_weight && (x == at::kHalf || x == at::kBFloat16), kOp,
              ": x and weight must share a type, or be int8 and int4, or be 16-bit floats and ",
              "integers, but got ", dtype_name(x), " and ", dtype_name(weight));
  return Arithmetic::kScaledWeights;
}

void check_absent(const char* argument, const Tensors& list, const char* why) {
  TORCH_CHECK(list.empty(), kOp, ": ", argument, " must be None ", why);
}

c10::ScalarType checked_output(const Call& call, const GroupedProduct& product, Dtypes allowed) {
  const auto own = static_cast<std::int64_t>(product.x[0].scalar_type());
  return checked_dtype(call, "output_dtype (by default that of x)",
                       call.given("output_dtype") ? call.integer("output_dtype") : own, allowed);
}

void check_weight_scales(const Call& check, const GroupedProduct& product) {
  const c10::ScalarType dtype = product.x[0].scalar_type();
  const bool int4 = product.weight[0].scalar_type() == at::kInt;
  TORCH_CHECK(!product.antiquant_scale.empty(), kOp,
              ": an integer weight beside a float x needs antiquant_scale, but got None");
  check_per_column(check, product, "antiquant_scale", product.antiquant_scale, {dtype}, int4);
  check_per_column(check, product, "antiquant_offset", product.antiquant_offset, {dtype}, int4);
  for (std::size_t i = 0; i < product.weight.size(); ++i) {
    const Tensor& scale = product.antiquant_scale[i];
    check.check_not_empty("an integer weight", product.weight[i]);
    if (!product.antiquant_offset.empty()) {
      check.check_shape("antiquant_offset", product.antiquant_offset[i], {scale.sym_sizes()});
    }
    if (scale.dim() != product.weight[i].dim()) continue;
    const c10::SymInt k = depth_of(product.weight[i]);
    const c10::SymInt blocks = scale.sym_size(-2);
    TORCH_CHECK(blocks > 0 && k % blocks == 0, kOp, ": the number of groups in antiquant_scale ",
                "must divide K = ", k, ", but got ", blocks);
    TORCH_CHECK_NOT_IMPLEMENTED(blocks == 1 || k / blocks % 32 == 0, kOp, ": an antiquant_scale ",
                                "whose groups are no multiple of 32 long is not implemented");
  }
}

c10::ScalarType checked_integer_output(const Call& call, const GroupedProduct& product) {
  const Call& check = call;
  const bool int4 = product.weight[0].scalar_type() == at::kInt;
  const c10::ScalarType out =
      int4 ? checked_output(call, product, kHalves)
           : checked_output(call, product, {at::kChar, at::kInt, at::kHalf, at::kBFloat16});
  TORCH_CHECK(out == at::kInt || !product.scale.empty(), kOp, ": an output of ", dtype_name(out),
              " from integers needs scale, but got None");
  if (int4 || out == at::kChar) {
    check_per_column(check, product, "scale", product.scale, {at::kLong, at::kUInt64}, int4);
  } else if (out == at::kHalf) {
    check_per_column(check, product, "scale", product.scale, {at::kFloat});
  } else {
    check_per_column(check, product, "scale", product.scale, {at::kBFloat16, at::kFloat});
  }
  if (out == at::kInt) report_ignored(call, "scale", "for an int32 output");
  if (is_float(out)) {
    check_per_column(check, product, "bias", product.bias, {at::kInt, at::kFloat, out});
    check_integer_factors(check, product);
  } else {
    check_per_column(check, product, "bias", product.bias, {at::kInt});
    check_absent("per_token_scale", product.per_token_scale, "for an integer output");
  }
  return out;
}

/// Checks the biases and scales, and gives the output's dtype.
c10::ScalarType checked_factors(const Call& call, const GroupedProduct& product,
                                Arithmetic arithmetic) {
  const c10::ScalarType dtype = product.x[0].scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(product.offset.empty() || product.is_a8w4(), kOp,
                              ": offset is not implemented, but for an int8 x with an int4 weight");
  TORCH_CHECK(!product.activation || !product.per_token_scale.empty(), kOp,
              ": act_type needs per_token_scale, but got None");
  TORCH_CHECK(product.form != ListForm::kIndexedSizes || dtype == at::kChar, kOp,
              ": group_list_type 2 needs an int8 x, but got ", dtype_name(dtype));
  TORCH_CHECK(!product.along_k || (arithmetic == Arithmetic::kFloat && product.bias.empty()), kOp,
              ": group_type 2 needs float operands and no bias");
  if (arithmetic == Arithmetic::kScaledWeights) {
    check_weight_scales(call, product);
  } else {
    constexpr const char* kWhy = "unless x is a float and weight an integer";
    check_absent("antiquant_scale", product.antiquant_scale, kWhy);
    check_absent("antiquant_offset", product.antiquant_offset, kWhy);
  }
  if (arithmetic == Arithmetic::kInteger) return checked_integer_output(call, product);
  check_absent("scale", product.scale, "for a float x");
  check_absent("per_token_scale", product.per_token_scale, "for a float x");
  check_per_column(call, product, "bias", product.bias,
                   {dtype == at::kHalf ? at::kHalf : at::kFloat});
  return checked_output(call, product, {dtype});
}

/// Whether an argument says that the tensors hold something other than their dtype.
bool renames(const Call& call, const char* argument, const Tensors& list) {
  if (!call.given(argument) || list.empty()) return false;
  const auto type = element_type(call.integer(argument));
  return !type || type->name != element_type(list[0].scalar_type()).name;
}

/// tuning_config, a hint for the chip's tiling, changes no result.
Results multiply(const Call& call) {
  const GroupedProduct product = read_product(call);
  if (has_small_floats(product) || renames(call, "x_dtype", product.x) ||
      renames(call, "weight_dtype", product.weight)) {
    TORCH_CHECK(call.has("x_dtype"), kOp, ": small floats need group_list as a tensor");
    const SmallFloatTypes types{call["x_dtype"], call["weight_dtype"], call["scale_dtype"],
                                call["per_token_scale_dtype"]};
    const c10::ScalarType dtype = checked_output(call, product, kFloats);
    return {Tensors{multiply_small_float_groups(call, product, types, dtype)}};
  }
  TORCH_CHECK(!renames(call, "scale_dtype", product.scale) &&
                  !renames(call, "per_token_scale_dtype", product.per_token_scale),
              kOp, ": scale_dtype and per_token_scale_dtype must be None but for small floats");
  const Arithmetic arithmetic = checked_arithmetic(product);
  check_grouped_operands(call, product);
  return {multiply_groups(call, product, checked_factors(call, product, arithmetic))};
}

constexpr const char* kLimits =
    "offset but for A8W4; small floats with several x or outputs, group_type 2 or act_type; "
    "antiquant_scale groups that are no multiple of 32 long";

const Operators kGroupedMatmul{
    {.schema = "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
               "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
               "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, Tensor? "
               "group_list=None, "
               "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
               "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
               "int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? "
               "output_dtype=None, "
               "int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, "
               "int? per_token_scale_dtype=None) -> Tensor[]",
     .run = multiply,
     .tuned = true,
     .limits = kLimits},
    {.schema =
         "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
         "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
         "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, int[]? group_list=None, "
         "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
         "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
         "int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]",
     .run = multiply,
     .tuned = true,
     .limits = kLimits},
};

}  // namespace
}  // namespace foothill::npu::grouped_matmul
