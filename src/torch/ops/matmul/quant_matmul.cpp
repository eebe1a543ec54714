// npu_quant_matmul. The codes of the operands and the shape of the scale select one of its forms.

#include <torch/library.h>

#include <algorithm>
#include <span>

#include "kernels/quantize/groupwise_matmul.h"
#include "support/parallel.h"
#include "support/quant_param.h"
#include "torch/device/memory/format.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/matmul/quant_operand.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::quant_matmul_ops {
namespace {

constexpr const char* kOp = "npu_quant_matmul";
constexpr std::int64_t kInt4Group = 256;
constexpr std::int64_t kFloatBlock = 128;

/// 0 stands for a size that is not given.
struct GroupSizes {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// A call whose operands are known to multiply.
struct QuantMatmulCall {
  const Call& check;
  const QuantOperand& x1;
  const QuantOperand& x2;
  const at::Tensor& scale;
  const at::Tensor& offset;
  const at::Tensor& pertoken;
  const at::Tensor& bias;
  const at::Tensor& y_scale;
  GroupSizes groups;
  const at::Tensor& out;

  const c10::SymInt& m() const { return x1.rows; }
  const c10::SymInt& k() const { return x1.columns; }
  const c10::SymInt& n() const { return x2.columns; }
};

c10::SymInt blocks_in(const c10::SymInt& length, std::int64_t block) {
  return (length + (block - 1)) / block;
}

void refuse(const char* argument, const at::Tensor& tensor, const char* when) {
  TORCH_CHECK(!tensor.defined(), kOp, ": ", argument, " must be None ", when);
}

void demand(const char* argument, const at::Tensor& tensor, const char* when) {
  TORCH_CHECK(tensor.defined(), kOp, ": ", argument, " is needed ", when, ", but got None");
}

void check_output(const QuantMatmulCall& call, const char* argument,
                  std::initializer_list<c10::ScalarType> allowed) {
  call.check.check_tensor(argument, call.out, allowed);
}

/// Each size is `allowed`, or is not given.
void check_groups(const QuantMatmulCall& call, GroupSizes allowed, const char* when) {
  const auto fits = [](std::int64_t size, std::int64_t most) { return size == 0 || size == most; };
  const GroupSizes& got = call.groups;
  TORCH_CHECK(fits(got.m, allowed.m) && fits(got.n, allowed.n) && fits(got.k, allowed.k), kOp,
              ": group_sizes must be 0 or [", allowed.m, ", ", allowed.n, ", ", allowed.k, "] ",
              when, ", but got [", got.m, ", ", got.n, ", ", got.k, "]");
}

/// The scales of blocks have their operand's batch or none, and then `tail`.
void check_block_scale(const Call& check, const char* argument, const at::Tensor& scale,
                       const QuantOperand& operand, c10::SymIntArrayRef tail) {
  c10::SymDimVector batched(operand.tensor.sym_sizes().slice(0, operand.tensor.dim() - 2));
  if (batched.empty()) return check.check_shape(argument, scale, {tail});
  batched.append(tail.begin(), tail.end());
  check.check_shape(argument, scale, {tail, batched});
}

/// The chip reads an operand and its scales in one order. `trailing` dimensions follow the matrix.
void check_same_transpose(const char* argument, const at::Tensor& x, const char* scale_argument,
                          const at::Tensor& scale, std::int64_t trailing) {
  const auto order = [](const at::Tensor& tensor, std::int64_t dim) -> std::optional<bool> {
    if (tensor.sym_size(dim) == 1 && tensor.sym_size(dim + 1) == 1) return std::nullopt;
    return tensor.sym_stride(dim + 1) == tensor.sym_stride(dim) * tensor.sym_size(dim);
  };
  const auto of_x = order(x, -2);
  const auto of_scale = order(scale, -2 - trailing);
  TORCH_CHECK(!of_x || !of_scale || of_x == of_scale, kOp, ": Input ", argument, " tensor and ",
              scale_argument, " tensor's transpose are not same, please check input: got strides ",
              x.sym_strides(), " and ", scale.sym_strides());
}

void check_same_transposes(const QuantMatmulCall& call, bool mx) {
  const at::Tensor& x1 = call.x1.tensor;
  const at::Tensor& x2 = call.x2.tensor;
  if (!mx && (call.pertoken.dim() != x1.dim() || call.scale.dim() != x2.dim())) return;
  check_same_transpose("x1", x1, "pertoken_scale", call.pertoken, mx ? 1 : 0);
  check_same_transpose("x2", x2, "scale", call.scale, mx ? 1 : 0);
}

/// One field of each int64 word.
std::vector<float> unpacked(const at::Tensor& words, float (*field)(std::int64_t)) {
  const at::Tensor dense = words.contiguous();
  std::vector<float> values(dense.numel());
  std::ranges::transform(std::span(dense.const_data_ptr<std::int64_t>(), values.size()),
                         values.begin(), field);
  return values;
}

std::vector<float> mapped(const at::Tensor& tensor, float (*function)(float)) {
  std::vector<float> values = floats_of(tensor);
  std::ranges::transform(values, values.begin(), function);
  return values;
}

Vector view_of(const std::vector<float>& values) {
  return {values.empty() ? nullptr : values.data(), DType::kFloat32, values.size() == 1 ? 0 : 1};
}

/// Calls `multiply(position, target, context)` for each matrix of the output.
template <class Multiply>
void for_each_product(const QuantMatmulCall& call, const Multiply& multiply) {
  const MutableMatrix all = mutable_rows_of(call.out, call.out.size(-1));
  const std::int64_t m = call.out.size(-2);
  const double cycles = static_cast<double>(call.k().expect_int() * all.columns * (m + 32)) / 32;
  for_each_job(kernel_context(), all.rows / m, cycles, [&](std::int64_t i, const Context& where) {
    multiply(i, all.block(i * m, 0, m, all.columns), where);
  });
}

void multiply_small_floats(const QuantMatmulCall& call, GridStack left_scales,
                           GridStack right_scales, DType working, const Epilogue& scaling = {}) {
  const ScaledStack left(call.x1, std::move(left_scales));
  const ScaledStack right(call.x2, std::move(right_scales));
  const c10::IntArrayRef batch = batch_of(call.out);
  for_each_product(call, [&](std::int64_t i, const MutableMatrix& target, const Context& where) {
    Epilogue epilogue = scaling;
    epilogue.bias = vector_of(call.bias);
    if (call.bias.defined() && call.bias.dim() == 3) {
      const std::int64_t skipped = i * call.bias.stride(0) * call.bias.element_size();
      epilogue.bias.data = static_cast<const std::byte*>(epilogue.bias.data) + skipped;
    }
    decoding_matmul(left.at(batch, i), right.at(batch, i), working, target, epilogue, where);
  });
}

/// For every form but integers with a scale for each channel, and A8W4.
void check_float_result(const QuantMatmulCall& call) {
  check_output(call, "output_dtype", {at::kHalf, at::kBFloat16, at::kFloat});
  if (call.bias.defined() && call.bias.scalar_type() != call.out.scalar_type()) {
    call.check.check_tensor("a bias that differs from output_dtype", call.bias, {at::kFloat});
  }
}

// One scale for the tensor or for each channel.

/// Upstream's table of the dtypes that go together.
void check_integer_dtypes(const QuantMatmulCall& call) {
  const Call& check = call.check;
  const c10::ScalarType out = call.out.scalar_type();
  check_output(call, "output_dtype", {at::kChar, at::kHalf, at::kBFloat16, at::kInt});
  if (call.pertoken.defined()) {
    check_output(call, "with pertoken_scale, output_dtype", {at::kHalf, at::kBFloat16});
  } else if (call.x1.is_packed()) {
    check_output(call, "for int4 without pertoken_scale, output_dtype", {at::kHalf});
  }
  if (out != at::kChar) refuse("offset", call.offset, "unless output_dtype is int8");

  if (out == at::kHalf && call.pertoken.defined()) {
    check.check_tensor("with pertoken_scale and a float16 output, scale", call.scale, {at::kFloat});
  } else if (out == at::kHalf || out == at::kChar) {
    check.check_tensor("for an int8 or float16 output, scale", call.scale, {at::kFloat, at::kLong});
  } else if (out == at::kBFloat16 && call.scale.scalar_type() == at::kLong &&
             !call.pertoken.defined()) {
    check.require_chip(Chips::kOnly950, "an int64 scale with a bfloat16 output");
  } else {
    check.check_tensor("for a bfloat16 or int32 output, scale", call.scale,
                       {at::kFloat, at::kBFloat16});
  }

  if (out == at::kBFloat16) {
    check.check_tensor("for a bfloat16 output, bias", call.bias,
                       {at::kInt, at::kFloat, at::kBFloat16});
  } else if (call.pertoken.defined()) {
    check.check_tensor("bias", call.bias, {at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
  } else {
    check.check_tensor("without pertoken_scale or a bfloat16 output, bias", call.bias, {at::kInt});
  }
}

void multiply_by_channel(const QuantMatmulCall& call) {
  const Call& check = call.check;
  const bool integers = is_integer(call.x1.code);
  const bool words = call.scale.scalar_type() == at::kLong;
  check_groups(call, {1, 1, 1}, "for a scale of one dimension");
  check.check_tensor("pertoken_scale", call.pertoken, {at::kFloat});
  check.check_tensor("offset", call.offset, {at::kFloat});
  check.check_shape("offset", call.offset, {{call.n()}, {1}});
  if (integers) {
    check_integer_dtypes(call);
    check.check_shape("pertoken_scale", call.pertoken, {{call.m()}});
  } else {
    check_float_result(call);
    check.check_tensor("scale", call.scale, {at::kFloat, at::kLong});
    check.check_shape("pertoken_scale", call.pertoken, {{call.m()}, {1}});
  }
  if (call.scale.dim() == 2) {
    check.check_shape("scale", call.scale, {{1, call.n()}});
  } else {
    check.check_shape("scale", call.scale, {{call.n()}, {1}});
  }
  if (call.out.is_meta()) return;

  // Where upstream passes a float32 scale through npu_trans_quant_param.
  const c10::ScalarType out = call.out.scalar_type();
  const bool truncates = !call.pertoken.defined() && (out != at::kBFloat16 || !integers);
  std::vector<float> scales, offsets;
  Epilogue epilogue{.row_scale = vector_of(call.pertoken)};
  if (out != at::kInt) {
    if (words) scales = unpacked(call.scale, quant_param_scale);
    if (!words && truncates) scales = mapped(call.scale, truncated_scale);
    epilogue.column_scale = scales.empty() ? vector_of(call.scale) : view_of(scales);
  }
  if (!integers) return multiply_small_floats(call, {}, {}, DType::kBFloat16, epilogue);

  if (call.offset.defined()) {
    offsets = mapped(call.offset, rounded_offset);
  } else if (words && out == at::kChar) {
    offsets = unpacked(call.scale, quant_param_offset);
  }
  epilogue.bias = view_of(offsets);
  BatchEpilogue finish{epilogue};
  set_bias(finish, call.bias);
  multiply_stacks(call.x1.stack(), call.x2.stack(), call.out, finish);
}

// Int4 weights with a scale for each group of k.

void multiply_by_group(const QuantMatmulCall& call) {
  const Call& check = call.check;
  const bool a8w4 = call.x1.code == Code::kInt8;
  const std::int64_t depth = call.groups.k == 0 ? kInt4Group : call.groups.k;
  TORCH_CHECK(depth % 2 == 0, kOp, ": the k of group_sizes must be even, but got ", depth);
  check_groups(call, {1, 1, depth}, "for int4 weights");
  check.check_rank("with a scale for each group, x1", call.x1.tensor, 2, 2);
  check.check_rank("with a scale for each group, x2", call.x2.tensor, 2, 2);
  check_output(call, "with a scale for each group, output_dtype", {at::kHalf, at::kBFloat16});
  check.check_tensor("pertoken_scale", call.pertoken, {at::kFloat});
  check.check_shape("pertoken_scale", call.pertoken, {{call.m(), 1}, {call.m()}});
  check.check_shape("scale", call.scale, {{blocks_in(call.k(), depth), call.n()}});
  if (a8w4) {
    TORCH_CHECK_NOT_IMPLEMENTED(!call.bias.defined(), kOp,
                                ": bias is not implemented for A8W4; offset adds to the sums");
    TORCH_CHECK(!call.x2.transposed, kOp, ": for A8W4, x2 must be (k, n/8) and not transposed, ",
                "but got strides ", call.x2.tensor.sym_strides());
    check.check_tensor("for A8W4, scale", call.scale, {at::kLong});
    check.check_tensor("for A8W4, offset", call.offset, {at::kFloat});
    check.check_shape("for A8W4, offset", call.offset, {{call.n()}});
  } else {
    constexpr const char* kWhen = "for A4W4 with a scale for each group";
    refuse("bias", call.bias, kWhen);
    demand("offset", call.offset, kWhen);
    demand("pertoken_scale", call.pertoken, kWhen);
    check.check_tensor("scale", call.scale, {at::kFloat});
    check.check_tensor("offset", call.offset, {at::kHalf});
    check.check_shape("offset, like scale,", call.offset, {call.scale.sym_sizes()});
    check_same_transposes(call, false);
  }
  if (call.out.is_meta()) return;

  const std::int64_t n = call.out.size(1);
  const auto scales = a8w4 ? unpacked(call.scale, quant_param_scale) : floats_of(call.scale);
  const std::vector<float> offsets = floats_of(call.offset);
  const std::vector<float> row_scales = floats_of(call.pertoken);
  GroupScaling scaling{.depth = depth, .right_scale = {scales.data(), n, 1, {depth, 1}}};
  if (!row_scales.empty()) scaling.row_scale = Grid::per_row(row_scales.data());
  if (a8w4) {
    // The chip splits each int8 into two int4, and leaves the bias of the low one to the offset.
    scaling.left_zero = 8;
    if (!offsets.empty()) scaling.offset = Grid::per_column(offsets.data());
  } else {
    scaling.right_zero = {offsets.data(), n, 1, {depth, 1}};
  }
  const MatrixStack left = a8w4 ? MatrixStack(call.x1.tensor.contiguous()) : call.x1.stack();
  groupwise_matmul(left.at({}, 0), call.x2.stack().at({}, 0), scaling, mutable_rows_of(call.out, n),
                   kernel_context());
}

// Float32 scales for blocks of both operands.

void multiply_int8_blocks(const QuantMatmulCall& call, const GridStack& left_scales,
                          const GridStack& right_scales) {
  const MatrixStack left = call.x1.stack();
  const MatrixStack right = call.x2.stack();
  const std::vector<float> bias = floats_of(call.bias);
  const c10::IntArrayRef batch = batch_of(call.out);
  for_each_product(call, [&](std::int64_t i, const MutableMatrix& target, const Context& where) {
    GroupScaling scaling{.depth = kFloatBlock,
                         .left_scale = left_scales.at(left.own_position(batch, i)),
                         .right_scale = right_scales.at(right.own_position(batch, i))};
    if (!bias.empty()) {
      scaling.bias = Grid::per_column(&bias[call.bias.dim() == 3 ? i * target.columns : 0]);
    }
    groupwise_matmul(left.at(batch, i), right.at(batch, i), scaling, target, where);
  });
}

void multiply_by_block(const QuantMatmulCall& call) {
  const Call& check = call.check;
  constexpr const char* kWhen = "with a scale for each block";
  check.require_chip(Chips::kOnly950,
                     c10::str("a scale of shape ", call.scale.sym_sizes(), ", for each block,"));
  demand("pertoken_scale", call.pertoken, kWhen);
  refuse("offset", call.offset, kWhen);
  check_float_result(call);
  check.check_tensor("scale", call.scale, {at::kFloat});
  check.check_tensor("pertoken_scale", call.pertoken, {at::kFloat});
  check.check_rank("with a scale for each block, pertoken_scale", call.pertoken, 2, 6);
  check_same_transposes(call, false);
  const auto size_of = [](std::int64_t given, const c10::SymInt& blocks, const c10::SymInt& all) {
    return (given == 0 ? blocks == all : given == 1) ? 1 : kFloatBlock;
  };
  const GroupSizes block{size_of(call.groups.m, call.pertoken.sym_size(-2), call.m()),
                         size_of(call.groups.n, call.scale.sym_size(-1), call.n()), kFloatBlock};
  check_groups(call, block, kWhen);
  const c10::SymInt groups = blocks_in(call.k(), block.k);
  check_block_scale(check, "pertoken_scale", call.pertoken, call.x1,
                    {blocks_in(call.m(), block.m), groups});
  check_block_scale(check, "scale", call.scale, call.x2, {groups, blocks_in(call.n(), block.n)});
  if (call.out.is_meta()) return;

  const bool floats = !is_integer(call.x1.code);
  GridStack left(call.pertoken, {block.m, block.k}, floats && call.x1.transposed);
  GridStack right(call.scale, {block.k, block.n}, floats && call.x2.transposed);
  if (!floats) return multiply_int8_blocks(call, left, right);
  multiply_small_floats(call, std::move(left), std::move(right), DType::kFloat32);
}

// E8M0 scales for each 32 elements of k.

void multiply_mx(const QuantMatmulCall& call) {
  const Call& check = call.check;
  TORCH_CHECK(!is_integer(call.x1.code) && call.x1.code != Code::kHiFloat8, kOp,
              ": float8_e8m0fnu scales need float8 or float4 operands, but got ",
              element_type(call.x1.code).name);
  check_float_result(call);
  check_groups(call, {1, 1, kMxBlock}, "for MX scales");
  check_block_scale(check, "pertoken_scale", call.pertoken, call.x1,
                    mx_scale_shape({call.m(), call.k()}, 1));
  check_block_scale(check, "scale", call.scale, call.x2, mx_scale_shape({call.k(), call.n()}, 0));
  if (call.x2.tensor.scalar_type() != at::kFloat) check_same_transposes(call, true);
  if (call.out.is_meta()) return;
  multiply_small_floats(call, GridStack::mx(call.pertoken, -1, call.x1.transposed),
                        GridStack::mx(call.scale, -2, call.x2.transposed), DType::kBFloat16);
}

// Float8 by float4, with a scale for each 32 weights and one for each channel of the result.

void multiply_scaled_weights(const QuantMatmulCall& call) {
  const Call& check = call.check;
  refuse("pertoken_scale", call.pertoken, "for float8 by float4, unless the scales are MX");
  check_float_result(call);
  check_groups(call, {1, 1, kMxBlock}, "for float8 by float4");
  check.check_tensor("scale", call.scale, {at::kBFloat16, at::kHalf});
  check.check_shape("scale", call.scale, {{blocks_in(call.k(), kMxBlock), call.n()}});
  check.check_tensor("y_scale", call.y_scale, {at::kLong});
  check.check_shape("y_scale", call.y_scale, {{1, call.n()}, {call.n()}});
  if (call.out.is_meta()) return;
  const auto scales =
      call.y_scale.defined() ? unpacked(call.y_scale, quant_param_scale) : std::vector<float>();
  multiply_small_floats(call, {}, {call.scale, {kMxBlock, 1}, call.x2.transposed}, DType::kFloat32,
                        {.column_scale = view_of(scales)});
}

// The operator.

GroupSizes checked_group_sizes(c10::IntArrayRef sizes) {
  if (sizes.empty()) return {};
  TORCH_CHECK(sizes.size() == 3, kOp,
              ": group_sizes only support input with three elements, but got ", sizes.size());
  TORCH_CHECK(std::ranges::min(sizes) >= 0 && std::ranges::max(sizes) <= 65535, kOp,
              ": group param value must conform to range [0, 65535], but got ", sizes);
  return {sizes[0], sizes[1], sizes[2]};
}

void check_operands(const QuantOperand& x1, const QuantOperand& x2) {
  using enum Code;
  const auto is_float8 = [](Code code) { return code == kE4M3 || code == kE5M2; };
  const bool mixes = (x1.code == kInt8 && x2.code == kInt4) ||
                     (is_float8(x1.code) && (is_float8(x2.code) || x2.code == kE2M1));
  TORCH_CHECK(x1.tensor.scalar_type() != at::kFloat, kOp, ": x1 must not be float32");
  TORCH_CHECK(x1.code == x2.code || mixes, kOp, ": x1 and x2 must share a type, or be int8 by ",
              "int4, or float8 by float8 or float4, but got ", element_type(x1.code).name, " and ",
              element_type(x2.code).name);
  TORCH_CHECK(x1.code != kInt4 || !x1.transposed, kOp, ": an int4 x1 must be (m, k/8) and not ",
              "transposed, but got strides ", x1.tensor.sym_strides());
  TORCH_CHECK(x1.columns == x2.rows, kOp, ": x1 and x2 must have the same k, but got shapes ",
              x1.tensor.sym_sizes(), " and ", x2.tensor.sym_sizes(),
              ", which hold k = ", x1.columns, " and ", x2.rows);
  TORCH_CHECK(!is_integer(x1.code) || x1.columns <= kMaxIntegerDepth, kOp, ": k must be at most ",
              kMaxIntegerDepth, ", but got ", x1.columns);
  TORCH_CHECK(x2.code != kInt4 || x2.columns % 8 == 0, kOp,
              ": an int4 x2 needs an n that is a multiple of 8, but got ", x2.columns);
  const Format format = format_of(x2.tensor);
  TORCH_CHECK(is_base(format) || is_nz(format), kOp,
              ": x2 should be in the original image format or nz format, but it is ",
              static_cast<int>(format));
}

/// Whether a scale holds E8M0 codes.
bool is_mx_scale(const Call& check, const char* argument, const at::Tensor& scale,
                 std::optional<std::int64_t> dtype) {
  check.check_tensor(argument, scale);
  if (!scale.defined()) {
    TORCH_CHECK(!dtype, kOp, ": ", argument, "_dtype needs ", argument, ", but got None");
    return false;
  }
  const ElementType own = element_type(scale.scalar_type());
  const auto named = dtype ? element_type(*dtype) : own;
  if (named && named->name == own.name) return own.code == Code::kE8M0;
  checked_code(check, c10::str(argument, "_dtype").c_str(), *dtype, {Code::kE8M0});
  check.check_tensor(argument, scale, {at::kByte, at::kChar});
  return true;
}

at::Tensor quant_matmul(
    const at::Tensor& left, const at::Tensor& right, const at::Tensor& scale,
    const std::optional<at::Tensor>& offset, const std::optional<at::Tensor>& pertoken_scale,
    const std::optional<at::Tensor>& bias, std::optional<std::int64_t> output_dtype,
    std::optional<std::int64_t> x1_dtype, std::optional<std::int64_t> x2_dtype,
    std::optional<std::int64_t> pertoken_scale_dtype, std::optional<std::int64_t> scale_dtype,
    at::OptionalIntArrayRef group_sizes, const std::optional<at::Tensor>& y_scale) {
  const Call check(kOp, "x1", left);
  TORCH_CHECK(right.defined() && scale.defined(), kOp,
              ": x2 and scale must be tensors, but got None");
  const QuantOperand x1 = checked_operand(check, "x1", left, x1_dtype);
  const QuantOperand x2 = checked_operand(check, "x2", right, x2_dtype);
  check_operands(x1, x2);
  const c10::SymDimVector shape = product_shape(check, left, right, x1.rows, x2.columns);
  const c10::ScalarType dtype =
      output_dtype ? checked_dtype(check, "output_dtype", *output_dtype,
                                   {at::kChar, at::kHalf, at::kBFloat16, at::kInt, at::kFloat})
                   : at::kChar;
  at::Tensor out = new_output(shape, dtype, left);
  const QuantMatmulCall call{check,
                             x1,
                             x2,
                             scale,
                             or_undefined(offset),
                             or_undefined(pertoken_scale),
                             or_undefined(bias),
                             or_undefined(y_scale),
                             checked_group_sizes(group_sizes.value_or(c10::IntArrayRef{})),
                             out};

  check.check_tensor("bias", call.bias);
  if (shape.size() == 3) {
    check.check_shape("bias", call.bias, {{call.n()}, {shape[0], 1, call.n()}});
  } else {
    check.check_shape("bias", call.bias, {{call.n()}});
  }
  const bool mx = is_mx_scale(check, "scale", scale, scale_dtype);
  TORCH_CHECK(mx == is_mx_scale(check, "pertoken_scale", call.pertoken, pertoken_scale_dtype), kOp,
              ": scale and pertoken_scale must both be float8_e8m0fnu, or neither");
  const bool scaled_weights = !mx && x2.code == Code::kE2M1;
  TORCH_CHECK(!scaled_weights || x1.code != Code::kE2M1, kOp, ": float4 operands need ",
              "scale_dtype float8_e8m0fnu, but got a scale of ", dtype_name(scale.scalar_type()));
  if (!scaled_weights)
    refuse("y_scale", call.y_scale, "but for float8 by float4 without MX scales");
  if (!is_integer(x1.code)) refuse("offset", call.offset, "for small floats");

  const bool row_of_words = scale.dim() == 2 && scale.scalar_type() == at::kLong;
  const bool by_channel = scale.dim() < 2 || row_of_words;
  if (mx) {
    multiply_mx(call);
  } else if (scaled_weights) {
    multiply_scaled_weights(call);
  } else if (x2.code == Code::kInt4 && (x1.code == Code::kInt8 || !by_channel)) {
    multiply_by_group(call);
  } else if (by_channel) {
    multiply_by_channel(call);
  } else {
    multiply_by_block(call);
  }
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_quant_matmul", .limits = "bias with A8W4; int4 as x1_dtype or x2_dtype"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
      "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, "
      "int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, "
      "int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
      on_any_device(TORCH_FN(quant_matmul)));
}

}  // namespace foothill::npu::quant_matmul_ops
